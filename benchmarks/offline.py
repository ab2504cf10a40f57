"""`inspect`, `check` and `diff` beside upstream's tools and `cat`, as whole commands.

The checkpoints are a real job's, as `dp_reshardable`. The page cache is warm, and each time is the
best of several rounds, in which the commands take turns.
"""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

from megatron_ckpt_fix.selftest.runner import ENVIRONMENT
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape

sys.path.insert(0, str(Path(__file__).parents[1]))

_SHAPES = (
    Shape(layers=8, hidden=320, ffn=960, heads=4, vocabulary=5632, qwen=True),
    Shape(layers=8, hidden=1024, ffn=3072, heads=16, vocabulary=16384, qwen=True),
)
_ROUNDS, _UPSTREAM_ROUNDS = 9, 3
_CHUNKS = (10_000, 100_000)
_OURS = [sys.executable, "-m", "megatron_ckpt_fix"]
_VERIFY = """
import sys
from megatron.core.dist_checkpointing.validation import verify_integrity_manifest
verify_integrity_manifest(sys.argv[1])
"""
_LOAD_AND_COMPARE = """
import sys, tempfile, torch
from megatron_ckpt_fix.selftest import machine
machine.prepare("native", False)
from megatron.core.dist_checkpointing import load_plain_tensors
torch.distributed.init_process_group("gloo", f"file://{tempfile.mktemp()}", world_size=1, rank=0)
a, b = map(load_plain_tensors, sys.argv[1:])
assert all(torch.equal(a[key], b[key]) for key in a if torch.is_tensor(a[key]))
"""

Command = Sequence[object]


def _save(shape: Shape, folder: Path) -> None:
    from megatron.core.dist_checkpointing.validation import save_integrity_manifest

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(Scenario("benchmark", "native", shape=shape, tp=2), seed=1)
    job.train_step(1)
    saving.save(job, folder / "plain")
    if os.environ["RANK"] == "0":
        shutil.copytree(folder / "plain", folder / "manifest")
        save_integrity_manifest(str(folder / "manifest"))


def _prepare(scratch: Path) -> None:
    import torch

    from megatron_ckpt_fix.selftest import machine
    from megatron_ckpt_fix.selftest.launch import Launcher
    from tools import synthetic

    machine.prepare("native", False)
    for number, shape in enumerate(_SHAPES):
        folder = scratch / f"job{number}"
        folder.mkdir()
        Launcher("native", False, scratch, True, 600).run(
            functools.partial(_save, shape, folder), 2, "", "save"
        )
    tensor = synthetic.cut(torch.ones(100, 4), range(1, 100))
    for chunks in _CHUNKS:
        synthetic.write(scratch / f"{chunks}", {f"t{n}": tensor for n in range(chunks // 100)})


def _start(command: Command) -> "subprocess.Popen[bytes]":
    quiet = {"PYTHONWARNINGS": "ignore", "PYTHONDONTWRITEBYTECODE": ""}
    env = os.environ | ENVIRONMENT | quiet | {"OMP_NUM_THREADS": "2"}
    return subprocess.Popen(list(map(str, command)), env=env, stdout=subprocess.DEVNULL)


def _seconds(*commands: Command) -> float:
    """They run at once."""
    start = time.perf_counter()
    processes = list(map(_start, commands))
    if {process.wait() for process in processes} != {0}:
        raise SystemExit(f"this failed: {commands}")
    return time.perf_counter() - start


def _megabytes(command: Command) -> float:
    """The peak of private memory over the command and its workers. Shared pages count once."""
    process, peak = _start(command), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            family = [process.pid, *(each.pid for each in psutil.Process(process.pid).children())]
            lines = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in family)
            sizes = (line.split()[1] for line in lines.splitlines() if line.startswith("Pss_Anon"))
            peak = max(peak, sum(map(int, sizes)))
        time.sleep(0.002)
    return peak / 1000


def _cats(folder: Path) -> list[Command]:
    """One for each of the two ranks' files, which are as large."""
    return [["cat", file] for file in folder.glob("*.distcp")]


def _report_job(folder: Path) -> None:
    plain, manifest = folder / "plain", folder / "manifest"
    ours: dict[str, Command] = {
        "inspect": [*_OURS, "inspect", plain],
        "check": [*_OURS, "check", plain],
        "check, with integrity.json": [*_OURS, "check", manifest],
        "diff": [*_OURS, "diff", plain, manifest],
    }
    runs = {name: [command] for name, command in ours.items()} | {"cat": _cats(plain)}
    upstream: dict[str, list[Command]] = {
        "verify_integrity_manifest": [[sys.executable, "-c", _VERIFY, manifest]],
        "load_plain_tensors": [[sys.executable, "-c", _LOAD_AND_COMPARE, plain, manifest]],
    }
    best: dict[str, float] = {}
    for number in range(_ROUNDS):
        for name, commands in (runs | upstream if number < _UPSTREAM_ROUNDS else runs).items():
            best[name] = min(best.get(name, 1e9), _seconds(*commands))
    print(f"\n{sum(file.stat().st_size for file in plain.iterdir()) / 1e6:,.0f} MB")
    for name, seconds in best.items():
        memory = f", {_megabytes(ours[name]):.0f} MB" if name in ours else ""
        print(f"  {name}: {seconds:.3f} s{memory}")
    for slower, faster in (
        ("verify_integrity_manifest", "check"),
        ("verify_integrity_manifest", "check, with integrity.json"),
        ("check", "cat"),
        ("load_plain_tensors", "diff"),
    ):
        print(f"  {slower} / {faster}: {best[slower] / best[faster]:.1f}", flush=True)


def _report_index(folder: Path) -> None:
    print(f"\n{int(folder.name):,} chunks")
    for words in (["inspect", folder], ["check", folder], ["diff", folder, folder]):
        seconds = min(_seconds([*_OURS, *words]) for _ in range(2))
        print(f"  {words[0]}: {seconds:.2f} s, {_megabytes([*_OURS, *words]):.0f} MB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        _prepare(Path(sys.argv[1]))
    else:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # As many as the cats use.
        with tempfile.TemporaryDirectory() as top:
            _seconds([sys.executable, __file__, top])
            for job in sorted(Path(top).glob("job*")):
                _report_job(job)
            for count in _CHUNKS:
                _report_index(Path(top, str(count)))
