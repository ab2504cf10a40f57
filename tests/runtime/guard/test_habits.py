"""The guard in loops that save and load as training frameworks do."""

import pytest
from support import Jobs

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]

WHOLE = "resume verified: 116 tensors, steps, learning rate, group settings, scheduler, RNG. "
# How the one line starts, and the checkpoint that it names.
NOTES = {
    "three folders": (WHOLE, "optimizer"),
    "streams first": (WHOLE, "optimizer"),
    "own files": (WHOLE, "optimizer"),
    "reference first": (WHOLE, "actor"),
    "reference with gradients": (WHOLE, "actor"),
    "freed in between": (WHOLE, "actor"),
    "flat schedule": (WHOLE.replace("scheduler, ", ""), "flat"),
    "head from elsewhere": ("resume verified: 112 tensors", "headless"),
    "ordinary start": ("weights-only load: there is nothing to compare", "converted"),
    "teacher alone": (
        "weights-only load: the job has put the model's earlier weights",
        "reference",
    ),
    "start with a reference": ("weights-only load verified: 29 tensors", "model"),
}
LACKS = "lacks keys that the job asked for, so they were not restored"
LOSSES = {
    "streams lost": "RNG differs (torch on rank 0)",
    "streams lost beside weights": "RNG differs (torch on rank 0)",
    "tracker never saved": "RNG differs (model-parallel-rng): the steps draw from it",
    "own weights lost": "weights differ (output_layer.weight)",
    "moment lost": "first moments differ (",
    "reference left in": "weights differ (",
    "moment lost before a reference": "first moments differ (",
    "start from nothing loaded": "weights differ (output_layer.weight)",
    "head lacking": f"headless {LACKS} (output_layer.weight)",
    "object lacking": f"actor {LACKS} (loader)",
    "key lacking on a fork": f"no-norm {LACKS} (decoder.final_layernorm.weight)",
    "no scheduler": "the scheduler was not loaded: its count is 0, was 2, so the warm-up starts",
}


@pytest.fixture(scope="module")
def said(tmp_path_factory, transformer_engine):
    folder = tmp_path_factory.mktemp("habits")
    with Jobs("guard_habits.py", folder, path=[transformer_engine]) as jobs:
        yield jobs


@pytest.mark.parametrize("habit", NOTES)
def test_one_line_for_the_whole_resume(habit, said):
    (line,), (start, checkpoint) = said["habits"][habit], NOTES[habit]
    assert line.startswith(f"INFO megatron-ckpt-fix: {start}") and "not verified" not in line
    assert line.endswith(f". Loaded from {checkpoint} into GPTModel")


@pytest.mark.parametrize("habit", LOSSES)
def test_what_is_lost_is_named(habit, said):
    (line,) = said["habits"][habit]
    start, _, problems = line.partition(" is not exact: ")
    assert start.startswith("WARNING") and problems.startswith(LOSSES[habit])
    assert ";" not in problems and line.endswith(" [state]")


def test_each_model_gets_a_line_of_its_own(said):
    critic, actor = said["several_models"]["actor and critic"]
    assert WHOLE.replace("116", "80") in critic and WHOLE in actor
    assert critic.endswith("Loaded from critic-optimizer into GPTModel")
    assert actor.endswith("Loaded from actor into GPTModel number 2")


def test_a_model_that_is_never_trained_gets_a_line(said):
    (frozen,) = said["several_models"]["no optimizer"]
    assert "weights-only load verified: 20 tensors" in frozen
    (spoiled,) = said["several_models"]["no optimizer, halves swapped"]
    assert spoiled.startswith("WARNING") and "load is not exact: weights differ" in spoiled
    (dropped,) = said["several_models"]["never trained"]
    assert "resume not verified: no update of the model followed it" in dropped


@pytest.mark.parametrize(
    ("policy", "raised", "outcome"),
    [
        ("other kinds", "", "not-exact"),
        ("its kind", "[state]", "not-exact"),
        ("ordinary start", "", "not-verified"),
        ("no fingerprints", "", "not-verified"),
        ("fingerprints wanted", "[unverified]", "not-verified"),
    ],
)
def test_only_the_listed_kinds_raise_and_each_verdict_is_reported(policy, raised, outcome, said):
    error, (event,) = said["policies"][policy]
    assert raised in error and bool(error) == bool(raised)
    assert (event["outcome"], event["model"]) == (outcome, "GPTModel")
    assert event["resume"] == (policy != "ordinary start")
    assert event["checkpoint"] in event["message"]


@pytest.mark.full("it needs two jobs of two ranks")
def test_separate_checkpoints_on_another_layout(said):
    (line,) = said["resume_apart"]
    assert "resume verified: 80 tensors, steps" in line


@pytest.mark.full("it needs two jobs of two ranks")
def test_two_models_with_a_frozen_stage_are_compared_in_step(said):
    actor, critic = said["frozen_stages"]
    assert "resume verified" in actor and "pp-actor" in actor
    assert "resume verified" in critic and "pp-critic" in critic
