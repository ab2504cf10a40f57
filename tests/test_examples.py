"""The hand-written Megatron-Core example, unmodified, on the CPU stand-in for a GPU."""

import re

import pytest
from support import REPOSITORY, python

pytestmark = pytest.mark.job

EXAMPLE = REPOSITORY / "examples" / "megatron_resume.py"


def run_example(*arguments, **variables):
    return python(EXAMPLE.with_name("on_cpu.py"), EXAMPLE, *arguments, timeout=200, **variables)


def losses_of(done):
    """As text: the example prints each with `repr`, which keeps every bit."""
    assert done.returncode == 0, done.stderr
    lines = re.findall(r"^step (\d+): loss (\d+\.\d+)$", done.stdout, re.MULTILINE)
    return {int(step): loss for step, loss in lines}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The checkpoint and the losses of a run that saves after step 4 and goes on to step 8."""
    checkpoint = tmp_path_factory.mktemp("example") / "checkpoint"
    return checkpoint, losses_of(run_example("--save", checkpoint))


def test_a_new_process_resumes_with_the_losses_of_the_straight_run(straight):
    checkpoint, losses = straight
    resumed = run_example("--load", checkpoint, MEGATRON_CKPT_FIX_STRICT="1")
    assert losses_of(resumed) == {step: losses[step] for step in (5, 6, 7, 8)}
    assert "resume verified: iteration 4" in resumed.stderr


def test_stock_megatron_cannot_resume(straight):
    checkpoint, _ = straight
    resumed = run_example("--load", checkpoint, MEGATRON_CKPT_FIX_DISABLE="all")
    assert resumed.returncode == 1 and "assert len(steps) == 1" in resumed.stderr, resumed.stderr
