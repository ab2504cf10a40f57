"""The bundle for an offline GPU machine: its report, its limits, and what it lets pass."""

import contextlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from packaging.requirements import Requirement
from support import REPOSITORY, TESTS, command, python

from tools import releases
from tools.bundle import main, supervision
from tools.bundle.layout import FALLBACKS, MANIFEST, PACKAGES, WHEELS
from tools.bundle.main import run_steps
from tools.bundle.steps import Result, cost, loop, selftest, unpack
from tools.bundle.supervision import RESULT, supervise

PASSES = (
    f"open({RESULT!r}, 'w').write({json.dumps(Result('passed', 'ok', {'n': 1}, []).as_json())!r})"
)
FAILS = "open('0.log', 'w').write('what the rank said'); raise RuntimeError('out of memory')"
# As a rank of the selftest does, the child leaves the step's process group.
HANGS = """
import os, time
def wait_for_the_others():
    os.mkdir(f"{os.getpid()}.hangs")
    time.sleep(600)
if not os.fork():
    os.setpgid(0, 0)
    open("child", "w").write(str(os.getpid()))
wait_for_the_others()
"""
# As in a collective, each rank goes on as soon as the one before it has ended.
RANKS_HANG = """
import os, time
def wait_for_a_peer(peer):
    os.mkdir(f"{os.getpid()}.hangs")
    os.read(peer, 1)
pipes = [os.pipe() for _ in range(6)]
for rank, (peer, _) in enumerate(pipes):
    if not os.fork():
        os.setpgid(0, 0)
        for other, (_, end) in enumerate(pipes):
            if other != (rank + 1) % len(pipes):
                os.close(end)
        wait_for_a_peer(peer)
        os._exit(1)
for _, end in pipes:
    os.close(end)
os.mkdir(f"{os.getpid()}.hangs")
time.sleep(600)
"""


def run(folder, programs, limit=60, whole_limit=600):
    def run_step(name, seconds):
        return supervise([sys.executable, "-c", programs[name]], folder / name, {}, seconds)

    file = folder / "report.json"
    status = run_steps(dict.fromkeys(programs, limit), whole_limit, run_step, file, {})
    return status, json.loads(file.read_text())


def outcomes(report):
    return [step["outcome"] for step in report["steps"].values()]


def start_the_limit_once_all_hang(monkeypatch, folder, processes):
    """However long they take to start, and later to log their stacks and to end."""

    def wait(process, timeout, real=subprocess.Popen.wait):
        while len(list(folder.glob("*.hangs"))) < processes and process.poll() is None:
            time.sleep(0.01)
        return real(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", wait)
    monkeypatch.setattr(supervision, "_SECONDS_TO_LOG", 60)
    monkeypatch.setattr(supervision, "_SECONDS_TO_END", 60)


def test_the_report_of_a_good_run(tmp_path):
    status, report = run(tmp_path, {"machine": PASSES, "loop": PASSES})
    assert (status, report["version"], report["ok"], report["machine"]) == (0, 1, True, {"n": 1})
    assert outcomes(report) == ["passed", "passed"]


def test_a_failed_step_has_its_reason_and_logs_and_the_next_one_runs(tmp_path):
    status, report = run(tmp_path, {"loop": FAILS, "silent": "pass", "cost": PASSES})
    assert (status, report["ok"], outcomes(report)) == (1, False, ["failed", "failed", "passed"])
    failed, silent, _ = report["steps"].values()
    assert failed["reason"] == "it ended with status 1: RuntimeError: out of memory"
    assert failed["logs"]["0.log"] == "what the rank said"
    assert "Traceback" in failed["logs"]["step.log"]
    assert silent["reason"].startswith("it left no result")


def test_a_hanging_step_is_ended_with_its_ranks_and_shows_where_it_stood(tmp_path, monkeypatch):
    start_the_limit_once_all_hang(monkeypatch, tmp_path / "loop", 2)
    clock = SimpleNamespace(monotonic=lambda: 2 if (tmp_path / "loop").exists() else 0)
    monkeypatch.setattr(main, "time", clock)  # Only the step takes time, and no slow disk.
    status, report = run(tmp_path, {"loop": HANGS, "cost": PASSES}, whole_limit=2)
    assert (status, outcomes(report)) == (1, ["failed", "skipped"])
    hung, skipped = report["steps"].values()
    assert hung["reason"] == "it had not ended after its limit of 2 s"
    assert "in wait_for_the_others" in hung["logs"]["step.log"]
    assert skipped["reason"] == "the whole run's 2 s were used up"
    child = int((tmp_path / "loop/child").read_text())
    with contextlib.suppress(psutil.NoSuchProcess):  # It may be reaped at any moment.
        assert psutil.Process(child).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def test_each_hanging_rank_shows_its_own_stack_whole(tmp_path, monkeypatch):
    start_the_limit_once_all_hang(monkeypatch, tmp_path / "loop", 7)
    step = supervise([sys.executable, "-c", RANKS_HANG], tmp_path / "loop", {}, 0.1)
    stacks = step["logs"]["step.log"].split("Fatal Python error: Aborted\n")[1:]
    functions = sorted(re.findall(r'File "<string>", line \d+ in (.+)', s) for s in stacks)
    assert functions == [["<module>"]] + [["wait_for_a_peer", "<module>"]] * 6


def test_there_is_a_report_while_a_step_runs(tmp_path):
    copies = "import shutil; shutil.copy('../report.json', 'seen.json')"
    run(tmp_path, {"loop": PASSES, "cost": copies})
    seen = json.loads((tmp_path / "cost/seen.json").read_text())
    assert (seen["ok"], outcomes(seen)) == (False, ["passed", "skipped"])


@pytest.fixture
def empty_bundle(tmp_path):
    """One for this Python, without wheels."""
    root = tmp_path / "carried"
    shutil.copytree(REPOSITORY / "tools/bundle", root / "bundle")
    version = "{}.{}".format(*sys.version_info)
    manifest = {"python": version, "architecture": platform.machine()}
    (root / MANIFEST).write_text(json.dumps(manifest))
    (root / "run.py").write_text("from bundle.main import main; raise SystemExit(main())")
    return root


def test_another_python_gets_a_report_that_says_so(empty_bundle, tmp_path):
    (empty_bundle / MANIFEST).write_text('{"python": "3.9", "architecture": "x86_64"}')
    done = python(empty_bundle / "run.py", "loop", cwd=tmp_path)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert (done.returncode, outcomes(report)) == (1, ["failed", "skipped", "skipped"])
    assert "the wheels are for Python 3.9" in report["steps"]["unpack"]["reason"]


def test_a_run_that_is_terminated_leaves_a_report_and_no_scratch(empty_bundle, tmp_path):
    started, scratch = tmp_path / "started", tmp_path / "scratch"
    scratch.mkdir()
    waits = f"import time; open({str(started)!r}, 'w'); time.sleep(600)"
    (empty_bundle / "bundle/steps/machine.py").write_text(waits)
    words, env = [sys.executable, empty_bundle / "run.py", "loop"], {"TMPDIR": str(scratch)}
    with subprocess.Popen(words, cwd=tmp_path, env=os.environ | env) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert (process.returncode, outcomes(report)) == (1, ["measured", "failed", "skipped"])
    assert report["steps"]["loop"]["reason"] == "the run was interrupted"
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("words", [["lop"], ["--patience", "0"], ["--report", "absent/r.json"]])
def test_a_mistake_is_refused_before_any_step(empty_bundle, tmp_path, words):
    done = python(empty_bundle / "run.py", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr


def test_a_fallback_is_unpacked_only_if_the_machine_has_none_that_works(empty_bundle, monkeypatch):
    own, scratch = empty_bundle.with_name("own"), empty_bundle.with_name("scratch")
    for package, source in {"working": "", "broken": "raise OSError", "tested": ""}.items():
        (own / package).mkdir(parents=True)
        (own / package / "__init__.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(own))
    for folder, packages in {
        FALLBACKS: ("working", "broken", "absent"),
        WHEELS: ["tested"],
    }.items():
        (empty_bundle / folder).mkdir()
        for package in packages:
            with zipfile.ZipFile(empty_bundle / folder / f"{package}-1-any.whl", "w") as wheel:
                wheel.writestr(f"{package}/__init__.py", "")
    result = unpack.run(scratch / "unpack", 0, empty_bundle)
    assert result.figures["from_the_machine"] == ["working"]
    assert sorted(os.listdir(scratch / PACKAGES)) == ["absent", "broken", "tested"]


@pytest.mark.parametrize("source", ["", "raise RuntimeError('no kernels')"])
def test_transformer_engine_is_hidden_only_if_it_is_broken(empty_bundle, monkeypatch, source):
    own, packages = empty_bundle.with_name("own"), empty_bundle.with_name(PACKAGES)
    (own / "transformer_engine").mkdir(parents=True)
    (own / "transformer_engine/__init__.py").touch()
    (own / "transformer_engine/pytorch.py").write_text(source)
    packages.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(own))
    monkeypatch.syspath_prepend(own)
    assert bool(
        unpack.run(packages.with_name("unpack"), 0, empty_bundle).figures["hidden"]
    ) == bool(source)
    done = python("-c", "import transformer_engine.pytorch", path=[packages])
    assert done.stderr.splitlines()[-1:] == ["ImportError: RuntimeError: no kernels"] * bool(source)


@pytest.mark.parametrize(
    ("outcome", "alarm", "is_good"),
    [("exact", False, True), ("exact", True, False), ("untested", False, False)],
)
def test_only_an_exact_scenario_passes(outcome, alarm, is_good):
    fixed = {"outcome": outcome, "alarm": alarm, "detail": "", "guard": []}
    assert (selftest.problem_of({"fixed": fixed}) == "") == is_good


@pytest.fixture(scope="module")
def good_loop():
    """The keys and columns are those of `parity` itself."""
    traces = TESTS / "samples/trace-v1"
    real = json.loads(command("parity", "--json", traces / "straight", traces / "resumed").stdout)
    columns = dict.fromkeys(real["steps"][0]["equal"], True)
    steps = [{"step": step, "equal": columns} for step in range(1, 7)]
    equal = real | {"first_difference": None, "steps": steps}
    return {
        "backend": "nccl",
        "saving": equal,
        "resumed": equal | {"steps": steps[3:]},
        "saves": [{"asynchronous": True}],
        "verdicts": [{"outcome": "verified"}],
        "warnings": [],
    }


@pytest.mark.parametrize(
    ("key", "change", "problem"),
    [
        ("resumed", {"first_difference": {"step": 4, "cause": "data"}}, "differs from step 4"),
        ("resumed", {"steps": []}, "only in part"),
        ("saving", {"not_compared": ["weight"]}, "only in part"),
        ("resumed", {"tests_a_resume": False}, "loaded no checkpoint"),
        ("verdicts", [], "the guard's verdicts"),
        ("saves", [{"asynchronous": False}], "not asynchronous"),
        ("backend", "gloo", "not nccl"),
        ("warnings", [{"message": "no checksums"}], "no checksums"),
    ],
)
def test_a_loop_passes_only_if_all_was_compared(good_loop, key, change, problem):
    assert loop.problems_of(good_loop, "nccl", asynchronous=True) == []
    spoilt = good_loop | {key: good_loop[key] | change if isinstance(change, dict) else change}
    (found,) = loop.problems_of(spoilt, "nccl", asynchronous=True)
    assert problem in found


def test_costs_are_ratios_to_stock():
    ranks = [{"seconds": 1, "cpu_seconds": 2}, {"seconds": 3, "cpu_seconds": 4}]
    assert cost.of_the_job(ranks) == {"seconds": 3, "cpu_seconds": 6}
    rounds = {"stock": (2, 9, 1), "no_guard": (1, 1, 7), "all": (3, 3, 3)}
    found = cost.beside_stock(
        {k: [{"seconds": n, "peak_mb": n} for n in v] for k, v in rounds.items()}
    )
    assert found["all"]["ratio_to_stock"] == {"seconds": 3, "peak_mb": 1.5}
    assert found["added_by_guard"] == {"seconds": 2, "peak_mb": 2}


def test_the_drivers_peak_shows_memory_that_is_gone_again(monkeypatch):
    import torch

    from tools.bundle.steps.meter import measure_on_gpu

    used, seen = [3e6], []

    def mem_get_info(device):
        seen.append(used[-1])
        return 80e6 - seen[-1], 80e6

    def work():
        used.append(9e6)
        while 9e6 not in seen:
            time.sleep(0.001)
        used.append(5e6)

    answers = {"memory_allocated": 1e6, "max_memory_allocated": 2e6, "memory_reserved": 4e6}
    idle = "current_device", "synchronize", "empty_cache", "reset_peak_memory_stats"
    for name, answer in (answers | dict.fromkeys(idle)).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "mem_get_info", mem_get_info)
    assert {name: size for name, size in measure_on_gpu(work).items() if "_mb" in name} == {
        "torch_before_mb": 1,
        "torch_peak_mb": 2,
        "driver_before_mb": 3,
        "driver_peak_mb": 9,
        "outside_torch_mb": 1,
    }


def python_with_only_torch(folder):
    """It links to the torch of the matrix's environment, and to what that requires."""
    version = releases.PYTHON[releases.BUNDLED]
    lender = REPOSITORY / ".nox" / f"matrix-{version.replace('.', '-')}" / "bin/python"
    if not lender.exists():
        pytest.skip("it borrows the environment that `make newest` or `make matrix` installs")
    where = "import importlib.util as u; print(u.find_spec('torch').origin)"
    theirs = Path(subprocess.check_output([lender, "-c", where], text=True)).parents[1]
    subprocess.run([lender, "-m", "venv", "--without-pip", folder], check=True)
    ours = folder / f"lib/python{version}/site-packages"
    wanted = ["torch"]
    for name in wanted:
        for found in importlib.metadata.distributions(name=name, path=[str(theirs)]):
            needs = map(Requirement, found.requires or ())
            wanted += {n.name for n in needs if not n.marker or n.marker.evaluate()} - {*wanted}
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (ours / top).exists():
                    (ours / top).symlink_to(theirs / top)
    return folder / "bin/python"


@pytest.mark.network
@pytest.mark.job
@pytest.mark.full("it builds the bundle, and runs it for minutes")
def test_the_bundle_needs_only_python_and_torch(tmp_path):
    bundle, bare = tmp_path / "bundle", python_with_only_torch(tmp_path / "venv")
    arguments = bundle, "--architecture", platform.machine()
    done = python("-m", "tools.bundle.build", *arguments, cwd=REPOSITORY)
    assert done.returncode == 0, done.stderr
    before = {*bundle.rglob("*"), *(tmp_path / "venv").rglob("*")}
    env = os.environ | {"PYTHONPATH": ""}
    status = subprocess.run([bare, bundle / "run.py", "--patience=3"], cwd=tmp_path, env=env)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    assert outcomes(report) == ["measured"] * 2 + ["passed"] * 3 + ["measured"], report["steps"]
    assert status.returncode == 0
    assert report["steps"]["unpack"]["figures"]["from_the_machine"] == []
    assert report["machine"]["versions"]["megatron-core"].startswith(releases.BUNDLED)
    assert before == {*bundle.rglob("*"), *(tmp_path / "venv").rglob("*")}
