"""SkyRL's habits, on megatron-core. Each load also checks that its patches were called."""

import pytest
from runs import OFFLOAD, Runs

REPLACED = "offload-keyerror-without-precision-aware"  # SkyRL has its own version of the function.
HALF_OFFLOADED = OFFLOAD | {"offload": 0.5}  # Its own patches mend only a whole offload.
CASES = {
    "plain": {},
    "cpu-offload": OFFLOAD,
    "cpu-offload-without-precision-aware": {"offload": 1.0},
    "half-offloaded": HALF_OFFLOADED,
    "fully-reshardable": {"format": "fully_reshardable", **OFFLOAD},
    "asynchronous": {"async_save": "in the worker", **OFFLOAD},
    "staged": {"async_save": "staged", **OFFLOAD},
    "two-ranks": {"ranks": 2, "dp": 2},
}


@pytest.fixture(scope="module")
def skyrl(tmp_path_factory):
    with Runs("in_skyrl", tmp_path_factory.mktemp("skyrl"), "global_step_3") as runs:
        yield runs


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_and_verified(skyrl, case):
    skyrl.check_exact(disable=REPLACED, **CASES[case])


def test_half_an_offload_drifts_on_stock(skyrl):
    skyrl.check_drift_on_stock(disable=REPLACED, **HALF_OFFLOADED)


def test_the_replaced_function_is_reported_and_the_rest_of_its_fix_stays(skyrl):
    needs_the_rest = {"format": "fully_reshardable", "offload": 1.0}
    straight = skyrl.start(strict="state,data,settings", **needs_the_rest)
    resumed = skyrl.resume(straight)
    assert resumed.drift_from(straight) == set()
    assert [fix for fix, state in resumed.status.items() if state == "shadowed"] == [REPLACED]
    (warning,) = resumed.warnings
    assert f"MEGATRON_CKPT_FIX_DISABLE={REPLACED}" in warning and warning.endswith("[fixes]")
    assert "lacks 'master_param'" in skyrl.resume(straight, disable=REPLACED).error


def test_what_the_replaced_function_loses_is_named(skyrl):
    straight = skyrl.start(strict="", format="fully_reshardable", special="fp32", **OFFLOAD)
    resumed = skyrl.resume(straight)
    assert "weights" in resumed.drift_from(straight)
    (verdict,) = resumed.verdicts
    assert verdict.startswith("resume is not exact") and "master weights differ" in verdict


def test_a_lost_moment_is_named(skyrl):
    skyrl.check_lost_moment(disable=REPLACED)


def test_a_tracker_that_was_never_saved_is_named(skyrl):
    straight = skyrl.start(REPLACED, dropout=True)
    resumed = skyrl.resume(straight, strict="")
    assert "loss" in resumed.drift_from(straight)
    (verdict,) = resumed.verdicts
    assert verdict.startswith("resume is not exact") and "model-parallel-rng" in verdict
