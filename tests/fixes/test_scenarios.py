"""The selftest's scenarios with one fix off, or with stock on one side of the checkpoint."""

import dataclasses
from collections import defaultdict

import pytest
from support import CAUGHT, CORE_FIXES, has_fault

from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.selftest.request import Trial, Variant
from megatron_ckpt_fix.selftest.runner import count_gpus, run_trials
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from megatron_ckpt_fix.selftest.sweep import pairs, possible_rows, sweep
from megatron_ckpt_fix.selftest.verdict import Judgement

# With only this fix switched off: the scenario that fails, how, and a word of the reason.
WITNESSES = {
    "native-adam-empty-template": (
        "native-step-zero-legacy",
        "crash",
        "AssertionError in state_dict",
    ),
    "scalar-step-treated-as-shard": ("native-fully-tp2", "crash", "'step'"),
    "shared-step-tensor": ("native", "silent drift from step 5", "steps"),
    "step-left-in-param-groups": ("native", "silent drift from step 5", "group settings"),
    "process-group-in-content-metadata": ("shared-metadata", "crash", "cannot pickle"),
    "offload-classes-in-common-state": ("offload-fully", "crash", "Weights only load failed"),
    "offload-step-reset": ("offload", "silent drift from step 5", "steps"),
    "offload-device-step-frozen": ("offload-zero", "silent drift from step 5", "steps"),
    "offload-sub-optimizers-not-refreshed": ("offload-gathered", "silent drift", "master weights"),
    "offload-weights-only-undone": ("offload-plain-weights", "silent drift from step 1", "weights"),
    "offload-keyerror-without-precision-aware": ("offload-plain-gathered", "crash", "KeyError"),
    "fully-reshardable-shifted-state": ("buckets-fully", "silent drift from step 5", "moments"),
    "padding-only-shard": ("small-buckets-dp3", "crash", "empty bucket"),
    "padding-overruns-bucket": ("tied-pp2", "crash", "Failed to validate global plan"),
    "mixed-dtype-index-mismatch": ("fp32-params", "crash", "save: AssertionError"),
    "fp32-shard-requires-grad": ("fp32-params", "crash", "leaf Variable"),
    "default-format-unsupported": ("native-default-format", "crash", "flattened_range"),
    "padding-flag-given-to-te": ("precise", "crash", "'bool' object has no attribute"),
    "int16-remainders-become-fp32": ("precise-fully", "crash", "set_scaled_state"),
    "cached-plan-omits-new-key": ("cached-plan", "crash", "resume: "),
    "template-without-is-loading": ("unflagged", "silent drift from step 5", "moments"),
    "param-groups-collide": ("decoupled-lr", "crash", "parameter group"),
    "lr-change-on-resume": ("new-lr", "silent drift from step 5", "learning rate"),
    "scheduler-adds-steps": ("rollback", "silent drift from step 5", "learning rate"),
    "scheduler-stale-weight-decay": ("other-decay", "silent drift from step 5", "weights"),
    "save-at-step-zero": ("native-step-zero-legacy", "crash", "exp_avg"),
    "sgd-has-no-state-initialiser": ("sgd", "crash", "'NoneType' object is not callable"),
    "stale-weights-with-overlapped-gather": ("overlap-dp2", "silent drift from step 5", "weights"),
    "offload-tied-copy-replaced": ("offload-half-tied-pp2-dp2", "silent drift", "weights"),
}
MENDED_TOO_BY = {"offload-classes-in-common-state": ["checkpoint-read-unchecked"]}
# These change no step of a run on one release; the named tests switch them off.
SHOWN_ELSEWHERE = {
    "dtype-key-rename": "test_a_checkpoint_of_the_release_before",
    "uninitialised-padding": "test_padding_is_saved_as_zeros",
    "optimizer-state-held-twice": "test_a_load_keeps_the_state_where_it_is",
    "layerwise-rejects-own-state": "test_the_layerwise_optimizer_loads_its_own_state",
    "save-overwrites-in-place": "test_faults.py",
    "failed-writer-hangs": "test_faults.py",
    "checkpoint-read-unchecked": "test_faults.py, test_pickles.py",
    "foreign-shard-unnoticed": "test_faults.py",
    "leftover-common-pt-wins": "test_saved_folder.py",
    "legacy-files-read-unchecked": "test_saved_folder.py",
    "plan-cache-read-unchecked": "test_pickles.py",
    "async-save-shares-host-tensors": "test_async_snapshot.py",
    "guard": "test_guard.py",
}
SAVED_BY_STOCK = [
    "native-dp2",
    "native-fully-tp2",
    "offload-fully",
    "offload-half-tp2",
    "precise-fully",
    "sgd",
    "new-lr",
]
RESUMED_BY_STOCK = {
    "control": "exact",
    "shared-metadata": "exact",
    "native-stepped": "drift",  # Its own faults at load remain; but it reads what we wrote.
    "offload-fully": "drift",
    "buckets-fully": "exact",
    "tied-pp2": "exact",
    "overlap-dp2": "exact",
}
# With the distributed optimizer, the same fault is silent.
COLLIDING = dataclasses.replace(SCENARIOS["decoupled-lr"], name="colliding", distributed=True)
SWEEP = sweep()
SWEEP_SAMPLE = [row for row in SWEEP if not row.muon][::4]  # Muon needs Python 3.12.


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory, with_transformer_engine):
    variants = defaultdict(dict)
    for fix, (scenario, *_) in WITNESSES.items():
        off = ",".join([fix, *MENDED_TOO_BY.get(fix, ())])
        variants[scenario][fix] = Variant(off, off)
    for scenario in SAVED_BY_STOCK:
        variants[scenario]["saved by stock"] = Variant("all", "")
    for scenario in RESUMED_BY_STOCK:
        variants[scenario]["resumed by stock"] = Variant("", "all")
    trials = [Trial(SCENARIOS[name], each) for name, each in variants.items()]
    trials.append(
        Trial(COLLIDING, {"off": Variant("param-groups-collide", "param-groups-collide")})
    )
    trials += [Trial(row, {"fixed": Variant("", "")}) for row in SWEEP_SAMPLE]
    with with_transformer_engine():
        results = run_trials(trials, tmp_path_factory.mktemp("selftest"), count_gpus())
    return {result.scenario.name: result.verdicts for result in results}


@pytest.mark.parametrize("fix", [f.name for f in CORE_FIXES if f.name not in SHOWN_ELSEWHERE])
def test_each_fix_is_needed(fix, verdicts, release):
    assert has_fault(fix, release)
    scenario, outcome, reason = WITNESSES[fix]
    verdict = verdicts[scenario][fix]
    assert str(verdict).startswith(outcome) and reason in verdict.detail, verdict


@pytest.mark.parametrize("fix", [fix for fix in WITNESSES if "silent" in WITNESSES[fix][1]])
def test_the_guard_and_parity_catch_what_the_docs_say(fix, verdicts):
    verdict = verdicts[WITNESSES[fix][0]][fix]
    CAUGHT[fix].check(verdict.guard * verdict.alarm, verdict.cause)
    assert verdict.alarm or verdict.cause != "lost-state"


def test_groups_that_collide_silently_are_caught(verdicts):
    verdict = verdicts["colliding"]["off"]
    CAUGHT["param-groups-collide"].check(verdict.guard, verdict.cause)


def test_the_docs_list_every_silent_fault():
    assert {fix.name for fix in FIXES if "silent" in fix.symptom.lower()} - {"guard"} <= set(CAUGHT)


@pytest.mark.parametrize("scenario", SAVED_BY_STOCK)
def test_we_resume_what_stock_saved(scenario, verdicts):
    verdict = verdicts[scenario]["saved by stock"]
    assert verdict == Judgement("exact")
    assert [" not verified" in line for line in verdict.guard] == [True]


@pytest.mark.parametrize("scenario", RESUMED_BY_STOCK)
def test_stock_reads_what_we_saved(scenario, verdicts):
    assert verdicts[scenario]["resumed by stock"].outcome == RESUMED_BY_STOCK[scenario]


def test_ranks_that_cannot_be_forked(tmp_path):
    trial = Trial(SCENARIOS["native"], {"fixed": Variant("", "")})
    (result,) = run_trials([trial], tmp_path, count_gpus(), may_fork=False)
    assert result.verdicts["fixed"] == Judgement("exact")


@pytest.mark.parametrize("row", [row.name for row in SWEEP_SAMPLE])
def test_a_sample_of_the_sweep(row, verdicts):
    assert verdicts[row]["fixed"] == Judgement("exact")


def test_the_sweep_is_seeded_and_covers_every_possible_pair():
    covered = {pair for row in SWEEP for pair in pairs(row.name.split("-"))}
    assert covered == {pair for row in possible_rows() for pair in pairs(row)}
    assert sweep() == SWEEP
