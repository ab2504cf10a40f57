"""What the guard says of real Megatron jobs. The selftest and the loops show it on real faults."""

import json

import pytest
from expectations import CAUGHT
from support import Jobs, command

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]

# One bit or one step on the last of two ranks, and how the complaint starts.
ALTERED = {
    "weight": "weights differ (decoder.layers.mlp.linear_fc1.weight[1])",
    "buffer": "buffers differ (decoder.final_layernorm.mean)",
    "device master": "master weights differ (",
    "host master": "master weights differ (",
    "first moment": "first moments differ (",
    "second moment": "second moments differ (",
    "device step": "steps: step is 3, was 2 for ",
    "host step": "steps: step is ",
    "rate": "learning rate: lr is 0.01",
    "setting": "group settings: eps is ",
    "scheduler": "scheduler: num_steps is 2 and 3, was 2",
    "loss scale": "loss scale: scale is ",
    "growth count": "loss scale: growth_tracker is 0 and 1, was 0",
    "python": "RNG differs (python on rank 1)",
    "numpy": "RNG differs (numpy on rank 1)",
    "torch": "RNG differs (torch on rank 1)",
    "device": "RNG differs (device on rank 1)",
    "tracker": "RNG differs (model-parallel-rng on rank 1)",
    "lost setting": "group settings: wd_mult is ",
    "shared step": "several parameters share one step tensor (",
    "replaced parameter": "the optimizer updates tensors that the model no longer holds (embedding",
}
WHOLE = "116 tensors, steps, learning rate, group settings, scheduler"
UNGUARDED = "resume not verified: the checkpoint was saved without the guard's fingerprints"
DATA = "data (no loader of Megatron's feeds this job)"
NOTES = {
    "second load": f"resume verified: {WHOLE}, RNG. Not compared: {DATA}",
    "no RNG": f"resume verified: {WHOLE}. Not compared: RNG (not loaded), {DATA}",
    "no scheduler": "resume verified: 116 tensors, steps, group settings, RNG. New in this job: "
    f"learning rate (lr). Not compared: scheduler (not loaded), {DATA}",
    "weights only": "weights-only load verified: 29 tensors, scheduler. Not compared: optimizer "
    "state (not loaded), RNG (not loaded)",
    "by stock": UNGUARDED,
    "overwritten by stock": UNGUARDED,
    "inference": "weights-only load verified: 29 tensors. Not compared: optimizer state (not "
    "loaded), RNG (not loaded)",
}
WARNINGS = {
    "damaged": "ckpt_guard.json is damaged",
    "stale masters": "the master weights are not the loaded ones",
    "unreadable at save": "a resume from this save cannot be verified: KeyError",
    "unreadable at load": "resume not verified: the guard cannot read this job's state",
}


@pytest.fixture(scope="module")
def said(tmp_path_factory, transformer_engine):
    with Jobs("guard_jobs.py", tmp_path_factory.mktemp("guard"), path=[transformer_engine]) as jobs:
        yield jobs


def test_one_line_on_the_first_rank(said):
    assert [rank["nothing"].partition(". Loaded from")[0] for rank in said["alterations"]] == [
        "INFO megatron-ckpt-fix: resume verified: 117 tensors, steps, learning rate, "
        f"group settings, scheduler, loss scale, RNG. Not compared: {DATA}",
        "",
    ]


@pytest.mark.parametrize("what", ALTERED)
def test_each_component_is_named_alone_and_strict_mode_raises_on_every_rank(what, said):
    for rank in said["alterations"]:
        start, _, problems = rank[what].partition("resume is not exact: ")
        assert start.startswith("raised") and problems.startswith(ALTERED[what])
        assert ";" not in problems


@pytest.mark.parametrize("intent", NOTES)
def test_what_was_left_out_on_purpose_is_no_alarm_and_not_claimed(intent, said):
    (line,) = said["intents"][intent].splitlines()
    assert line.partition(". Loaded from")[0] == f"INFO megatron-ckpt-fix: {NOTES[intent]}"


@pytest.mark.parametrize("trouble", WARNINGS)
def test_warnings(trouble, said):
    (line,) = said["intents"][trouble].splitlines()
    assert line.startswith("WARNING") and WARNINGS[trouble] in line


@pytest.mark.parametrize("change", ["dp2-to-dp3", "tp2-to-dp2", "tp2-to-pp2"])
def test_another_layout(change, said):
    verified, _, rest = said[change]["plain"].partition(". ")
    assert f"resume verified: {117 if change == 'dp2-to-dp3' else 80} tensors, steps" in verified
    assert rest.startswith(f"Not compared: RNG (another layout), {DATA}. Loaded from")
    assert "not exact: first moments differ" in said[change]["altered"]


@pytest.mark.parametrize(
    ("damage", "fix"),
    [
        ("flipped", "checkpoint-read-unchecked"),
        ("foreign", "foreign-shard-unnoticed"),
        ("leftover", "leftover-common-pt-wins"),
    ],
)
def test_damage_that_gets_through_with_its_fix_off(damage, fix, said):
    CAUGHT[fix].check([said["spoiled"][damage]])


def test_a_load_on_one_rank_does_not_wait_for_the_others(said):
    assert "load not verified: without validate_access_integrity" in said["alone"]
    assert "an earlier load is not verified" in said["alone"] and "WARNING" not in said["alone"]


def test_buffers_are_not_judged_once_the_model_has_run_unseen(said):
    assert said["uncalled"].startswith("INFO")
    assert "final_layernorm.mean (the model ran without its forward hooks)" in said["uncalled"]


def test_no_frame_of_ours_runs_after_the_first_step(said):
    assert said["frames"]["first"], "the profile would not have shown them"
    assert said["frames"]["second"] == said["frames"]["after a save"] == []


@pytest.mark.parametrize(("trace", "cause"), [("resumed", None), ("forgetful", "lost-state")])
def test_parity_places_a_hand_written_loop(trace, cause, said):
    found = json.loads(command("parity", *said[trace], "--json").stdout)
    assert [step["step"] for step in found["steps"]] == [3, 4, 5]
    assert (found["first_difference"] or {}).get("cause") == cause
