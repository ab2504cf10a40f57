"""slime's own training actor, which loads a reference and a teacher into the actor's model."""

import pytest
from runs import FIXED, Runs

REFERENCE = "--use-kl-loss --kl-loss-coef 0.01"
TEACHER = "--use-opd --opd-type megatron --opd-teacher-load {teacher}"
OFFLOAD = "--optimizer-cpu-offload --use-precision-aware-optimizer --optimizer-offload-fraction 0.5"
CASES = {
    "actor": {},
    "reference": {"flags": REFERENCE},
    "reference-and-teacher": {"flags": f"{REFERENCE} {TEACHER}"},
    "sleeping": {"flags": f"{REFERENCE} --offload-train", "ranks": 2},
    "cpu-offload": {"flags": OFFLOAD},
}


@pytest.fixture(scope="module")
def slime(tmp_path_factory):
    with Runs("in_slime", tmp_path_factory.mktemp("slime"), ".") as runs:
        yield runs


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_and_verified(slime, case):
    flags = CASES[case].get("flags", "").format(teacher=slime.export(seed=8))
    slime.check_exact(**CASES[case] | {"base": slime.export(), "flags": flags})


def test_a_reference_that_was_converted_with_the_fixes(slime):
    slime.check_exact(base=slime.export(FIXED), flags=REFERENCE)


def test_a_critic_is_warned_of_its_new_head_and_then_resumes_in_strict_mode(slime):
    critic = {"flags": "--advantage-estimator ppo", "role": "critic"}
    straight = slime.start(strict="data,settings,fresh-start", base=slime.export(), **critic)
    (warning,) = straight.warnings
    assert "output_layer.bias" in warning and warning.endswith("[state]")
    resumed = slime.resume(straight, strict="1")
    assert resumed.drift_from(straight) == set()
    (verdict,) = resumed.verdicts
    assert verdict.startswith("resume verified: ")
    slime.check_on_disk(straight)


def test_a_critic_whose_head_may_be_missing_starts_in_strict_mode(slime):
    critic = {"flags": "--advantage-estimator ppo", "role": "critic", "base": slime.export()}
    slime.check_exact(missing="output_layer.bias", **critic)
    first = slime.start(missing="output_layer.bias", **critic).lines[0]
    assert first.endswith("allows: output_layer.bias")
    with pytest.raises(AssertionError, match=r"asks for: output_layer\.bias"):
        slime.start(missing="value_head.*", **critic)


def test_cpu_offload_drifts_on_stock(slime):
    slime.check_drift_on_stock(base=slime.export(), flags=OFFLOAD)


@pytest.mark.parametrize("flags", ["", REFERENCE], ids=["alone", "reference"])
def test_a_lost_moment_is_named(slime, flags):
    slime.check_lost_moment(base=slime.export(), flags=flags)
