"""NeMo-RL's habits, on Megatron-Bridge's own save and load."""

import pytest
from runs import FIXED, Runs

CASES = {
    "policy": {},
    "reference": {"reference": True},
    "several-updates": {"updates": 3},
    "cpu-offload": {"offload": 1.0},
    "asynchronous": {"async_save": True, "offload": 1.0, "reference": True},
    "two-ranks": {"ranks": 2, "reference": True},
}


@pytest.fixture(scope="module")
def nemo_rl(tmp_path_factory):
    with Runs("in_nemo_rl", tmp_path_factory.mktemp("nemo-rl"), "step_3") as runs:
        yield runs


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_and_verified(nemo_rl, case):
    nemo_rl.check_exact(base=nemo_rl.export(), **CASES[case])


def test_a_reference_that_was_converted_with_the_fixes(nemo_rl):
    nemo_rl.check_exact(base=nemo_rl.export(FIXED), reference=True)


def test_cpu_offload_drifts_on_stock(nemo_rl):
    nemo_rl.check_drift_on_stock(base=nemo_rl.export(), offload=1.0)


def test_a_lost_moment_is_named(nemo_rl):
    nemo_rl.check_lost_moment(base=nemo_rl.export(), reference=True)
