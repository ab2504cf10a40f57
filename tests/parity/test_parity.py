"""`run --trace` and `parity`, on a hand-written loop without Megatron."""

import json
import os
import shutil
import sys

import pytest
from support import TESTS, command, python

pytestmark = pytest.mark.job

LOOP = TESTS / "probes" / "plain_loop.py"
# The words that the loop is given, and the first difference: step, cause, components.
FAULTS = {
    "resume step-reset": (4, "lost-state", {"steps"}),
    "resume no-rng": (4, "lost-state", {"RNG"}),
    "resume no-weights": (4, "lost-state", {"weights", "master weights"}),
    "resume data": (5, "data", {"inputs"}),
    "resume meddling": (5, "changed-state", {"weights", "master weights"}),
    "resume noise": (5, "gradients", {"gradients"}),
    "resume update": (5, "update", {"weights", "master weights"}),
    "seed": (1, "different-start", {"weights", "master weights"}),
}
# One import of torch serves them all.
FORKING = """
import os, sys, torch, torch._dynamo, plain_loop
from megatron_ckpt_fix.parity.hooks import Tracing
for words in sys.argv[1:]:
    if not os.fork():
        Tracing(words)
        plain_loop.train("saved.pt", *words.split())
        os._exit(0)
    os.wait()
"""
SCALED = """
import torch
model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
optimizers = [torch.optim.SGD([param]) for param in model.parameters()]
for factor in (1, float("inf"), 1):
    model.zero_grad()
    scaler.scale(model(torch.ones(1)) * factor).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    done = command("run", "--trace", "straight", "--", sys.executable, LOOP, "saved.pt", cwd=folder)
    assert done.returncode == 0, done.stderr
    runs = *FAULTS, "resume", "resume kill", "short", "method", "resume method"
    done = python("-c", FORKING, *runs, path=[LOOP.parent], cwd=folder)
    assert "Traceback" not in done.stderr, done.stderr
    return folder


def parity(*traces):
    done = command("parity", *traces, "--json")
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"status": done.returncode}


def refusal(*traces):
    done = command("parity", *traces)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    return line


def edited(trace, to, change):
    (file,) = shutil.copytree(trace, to).iterdir()
    file.write_text("".join(change(file.read_text().splitlines(keepends=True))))
    return to


def test_an_exact_resume(traces):
    found = parity(traces / "straight", traces / "resume")
    assert (found["status"], found["equal"], found["resumed_before"]) == (0, True, [4])
    assert [step["step"] for step in found["steps"]] == [4, 5, 6]
    columns = "weights masters moments steps settings RNG inputs outputs gradients update"
    assert found["steps"][0]["equal"] == dict.fromkeys(columns.split(), True)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("order", [1, -1])
def test_the_first_difference_and_its_cause(fault, order, traces):
    found = parity(*[traces / "straight", traces / fault][::order])
    first = found["first_difference"]
    components = {each["component"] for each in first["mismatches"]}
    assert (first["step"], first["cause"], components) == FAULTS[fault]
    assert (found["status"], found["equal"]) == (1, False)


@pytest.mark.full("it needs jobs of its own")
def test_two_optimizers_make_one_step_and_a_skipped_update_counts(tmp_path):
    done = command("run", "--trace", "trace", "--", sys.executable, "-c", SCALED, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    steps = parity(tmp_path / "trace", shutil.copytree(tmp_path / "trace", tmp_path / "b"))["steps"]
    assert ["gradients" in step["equal"] for step in steps] == [True, False, True]


def test_the_report_in_words(traces):
    lines = command("parity", traces / "straight", traces / "resume step-reset").stdout.splitlines()
    grid = dict(zip(lines[0].split(), lines[1].split(), strict=False))
    assert (grid["step"], grid["weights"], grid["steps"]) == ("4", "=", "DIFF")
    assert lines[-2:] == [
        "First difference at step 4: state was lost at the load.",
        "  steps: 0.weight is 3 against 0 and 3 more, on rank 0",
    ]


def test_two_runs_from_scratch_are_no_proof_of_a_resume(traces):
    done = command("parity", traces / "straight", traces / "short")
    assert done.returncode == 0 and "says nothing about a resume" in done.stdout


def test_nor_are_two_resumed_runs_or_one_folder(traces):
    found = parity(traces / "resume", traces / "resume kill")
    assert (found["equal"], found["tests_a_resume"]) == (True, False)
    assert parity(traces / "straight", traces / "resume")["tests_a_resume"]
    assert "the same folder" in refusal(traces / "resume", traces / "resume/.")


def test_a_model_that_is_trained_through_a_method_evaluated_and_pickled(traces):
    found = parity(traces / "method", traces / "resume method")
    assert (found["equal"], len(found["steps"])) == (True, 3)


def test_a_trace_survives_a_kill(traces, tmp_path):
    assert len(parity(traces / "straight", traces / "resume kill")["steps"]) == 1
    cut = edited(traces / "resume", tmp_path / "cut", lambda lines: [*lines[:-1], lines[-1][:50]])
    assert len(parity(traces / "straight", cut)["steps"]) == 2


def test_no_step_in_common_is_an_error(traces):
    assert "no step in common" in refusal(traces / "short", traces / "resume")


def test_the_steps_before_a_resume_do_not_stand_in_for_it(traces, tmp_path):
    for part in ("short", "resume"):
        shutil.copytree(traces / part, tmp_path / "both", dirs_exist_ok=True)
    (file,) = (traces / "resume").iterdir()
    header, *rest = file.read_text().splitlines(keepends=True)
    later = json.dumps(json.loads(header) | {"started": 2**63}) + "\n"
    (tmp_path / "both" / file.name).write_text("".join([later, *rest]))
    assert "no step in common" in refusal(traces / "short", tmp_path / "both")
    assert len(parity(traces / "straight", tmp_path / "both")["steps"]) == 6


def with_header(**changes):
    return lambda lines: [json.dumps(json.loads(lines[0]) | changes) + "\n", *lines[1:]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_header(ranks=2), "no trace of rank 1 of 2"),
        (with_header(trace=2), "from a newer megatron-ckpt-fix"),
        (lambda lines: [], "holds no trace"),
        (lambda lines: lines[:1], "the second no step"),
        (lambda lines: lines[1:], "not the start of a trace"),
        (lambda lines: [*lines[:3], *lines[4:]], "a step before it is missing"),
        (lambda lines: [*lines[:2], "{\n", *lines[3:]], "damaged in line 3"),
        (lambda lines: [*lines[:2], "[]\n", *lines[3:]], "damaged in line 3"),
    ],
)
def test_a_bad_trace_is_never_a_pass(change, reason, traces, tmp_path):
    assert reason in refusal(traces / "straight", edited(traces / "resume", tmp_path / "t", change))


def test_a_missing_folder(traces, tmp_path):
    assert "is not a folder" in refusal(traces / "straight", tmp_path / "nowhere")


@pytest.mark.parametrize(("folder", "reason"), [("", "needs the name"), (os.devnull, "not a fol")])
def test_a_bad_folder_is_refused_before_the_job_starts(folder, reason):
    done = command("run", "--trace", folder, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (2, "") and reason in done.stderr


def test_version_1_still_opens():
    sample = TESTS / "samples" / "trace-v1"
    first = parity(sample / "straight", sample / "resumed")["first_difference"]
    assert (first["step"], first["cause"]) == (4, "lost-state")
    assert first["mismatches"][0]["values"] == [3, 0]
