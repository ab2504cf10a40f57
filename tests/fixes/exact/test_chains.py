"""Jobs whose ranks do not all have rank 0's optimizers, groups or steps.

They use the stand-in for Apex, which gives an empty group no step.
"""

import os

import pytest
from expectations import at_least
from support import Jobs, command

from megatron_ckpt_fix.selftest.scenarios import FULLY, GATHERED, LEGACY

pytestmark = [pytest.mark.job, pytest.mark.release, pytest.mark.full("they start many ranks")]

STOCK, FIXED = "all", ""
MOE = {"dp": 2, "experts": True}
LATE_EXPERTS = MOE | {"pp": 2, "late_experts": True}
FROZEN_FIRST = {"pp": 2, "trained": "late", "format": FULLY}
FORMS = {
    "reshardable": {},
    "fully": {"format": FULLY},
    "gathered": {"format": GATHERED},
    "legacy": {"format": LEGACY},
    "undistributed": {"distributed": False},
    "fp32": {"distributed": False, "precision": "fp32"},
}


@pytest.fixture(scope="module")
def jobs():
    with Jobs("resume_jobs.py", "fused") as jobs:
        yield jobs


@pytest.fixture
def stages_agree(release):
    if not at_least(release, "0.14.0"):
        pytest.skip("stock cannot do this with stages that have different optimizers")


def saved(jobs, options, disable, folder):
    assert jobs["save", options, disable, str(folder)] == str(folder)
    return str(folder)


@pytest.mark.parametrize("form", ["reshardable", "fully", "gathered", "undistributed"])
def test_stocks_save_with_no_experts_on_the_first_stage(form, jobs, tmp_path, request):
    if form == "undistributed":
        request.getfixturevalue("stages_agree")
    options = LATE_EXPERTS | FORMS[form]
    assert jobs["resume", options, FIXED, saved(jobs, options, STOCK, tmp_path)] == "exact"


def test_a_tied_weight_on_stages_with_different_optimizers(jobs, tmp_path):
    options = LATE_EXPERTS | {"format": FULLY, "tied": True}
    assert jobs["resume", options, FIXED, saved(jobs, options, FIXED, tmp_path)] == "exact"


@pytest.mark.usefixtures("stages_agree")
def test_stock_finds_the_step_in_our_save(jobs, tmp_path):
    ours = saved(jobs, FROZEN_FIRST, FIXED, tmp_path)
    assert jobs["resume", FROZEN_FIRST, STOCK, ours] == "exact"


@pytest.mark.usefixtures("stages_agree")
def test_a_step_that_stock_did_not_save_is_told(jobs, tmp_path):
    resume = "resume", FROZEN_FIRST, FIXED, saved(jobs, FROZEN_FIRST, STOCK, tmp_path)
    assert jobs[resume].startswith("drift; ") and "moments but not its step" in jobs[resume]
    strict = jobs[(*resume, {"MEGATRON_CKPT_FIX_STRICT": "state"})]
    assert strict.startswith("CheckpointFixError") and "moments but not its step" in strict


@pytest.mark.usefixtures("stages_agree")
def test_the_guard_does_not_verify_a_resume_that_lost_its_step(jobs, tmp_path):
    off = "step-taken-from-rank-0"
    found = jobs["resume", FROZEN_FIRST, off, saved(jobs, FROZEN_FIRST, off, tmp_path)]
    assert found.startswith("drift; ") and "steps: step is 0, was 2" in found


@pytest.mark.parametrize("form", ["fully", "undistributed"])
@pytest.mark.parametrize("whole", [False, True], ids=["from-ep2", "from-ep1"])
def test_stocks_save_through_another_expert_size(form, whole, jobs, tmp_path):
    """The random streams are left behind on the way, so the results are compared on disk."""
    here, there = (MOE | FORMS[form] | {"whole_experts": each} for each in (whole, not whole))
    source = saved(jobs, here, STOCK, tmp_path / "source")
    moved = jobs["move", there, FIXED, source, str(tmp_path / "moved")]
    back = jobs["move", here, FIXED, moved, str(tmp_path / "back")]
    again = jobs["move", here, FIXED, source, str(tmp_path / "again")]
    found = command("diff", back, again)
    assert found.returncode == 0, (moved, back, found.stdout + found.stderr)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_experts_train(form, jobs, tmp_path):
    options = MOE | {"trained": "experts"} | FORMS[form]
    assert jobs["resume", options, FIXED, saved(jobs, options, FIXED, tmp_path)] == "exact"


@pytest.mark.parametrize(
    "options",
    [
        MOE | {"trained": "dense", "format": FULLY},
        LATE_EXPERTS | {"trained": "experts", "precision": "fp16"},
        {"pp": 2, "trained": "early"},
        {"pp": 2, "trained": "early", "distributed": False},
        {"pp": 2, "trained": "late", "format": GATHERED},
        {"pp": 2, "trained": "late", "format": LEGACY},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_other_parts_are_frozen(options, jobs, tmp_path, request):
    if options.get("precision") == "fp16":  # Each optimizer reduces its overflow flag.
        request.getfixturevalue("stages_agree")
    assert jobs["resume", options, FIXED, saved(jobs, options, FIXED, tmp_path)] == "exact"


@pytest.mark.skipif("PREVIOUS_MEGATRON" not in os.environ, reason="`make matrix` provides it")
@pytest.mark.parametrize("form", ["fully", "gathered"])
def test_keys_from_a_release_whose_first_stage_had_one_optimizer(form, jobs, tmp_path, release):
    if release != "0.14.0":
        pytest.skip("the release before has the same optimizers on each stage")
    options = LATE_EXPERTS | FORMS[form]
    with Jobs("resume_jobs.py", "fused", path=[os.environ["PREVIOUS_MEGATRON"]]) as older:
        source = saved(older, options, STOCK, tmp_path)
    assert "chained_0." in jobs["resume", options, STOCK, source]
    assert jobs["resume", options, FIXED, source] == "exact"
