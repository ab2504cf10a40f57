"""The selftest's scenarios with one fix off, or with stock on one side of the checkpoint."""

import dataclasses
from collections import defaultdict

import pytest
from expectations import CAUGHT, MENDED_TOO_BY, WITNESSES, has_fault
from support import parameters, selected

from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.selftest.judgement import Judgement
from megatron_ckpt_fix.selftest.request import Trial, Variant
from megatron_ckpt_fix.selftest.runner import count_gpus, run_trials
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from megatron_ckpt_fix.selftest.sweep import pairs, possible_rows, sweep

# The sample switches only these off. test_selftest.py shows every fault on stock.
SAMPLED_FIXES = [
    "native-adam-empty-template",
    "shared-step-tensor",
    "offload-step-reset",
    "fully-reshardable-shifted-state",
    "lr-change-on-resume",
    "scheduler-adds-steps",
]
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


def without(fix):
    off = ",".join([fix, *MENDED_TOO_BY.get(fix, ())])
    return SCENARIOS[WITNESSES[fix][0]], Variant(off, off)


def trial_of(test):
    """The scenario, and the fixes that are off, which a test's `runs` mark names."""
    return test.get_closest_marker("runs").kwargs["trial"](**parameters(test))


@pytest.fixture(scope="module")
def judgements(request, tmp_path_factory, with_transformer_engine):
    """The trials of the selected tests in one batch, since each batch imports Megatron."""
    variants = defaultdict(dict)
    for scenario, variant in map(trial_of, selected(request, "judgements")):
        variants[scenario][str(variant)] = variant
    trials = [Trial(*each) for each in variants.items()]
    with with_transformer_engine():
        results = run_trials(trials, tmp_path_factory.mktemp("selftest"), count_gpus())
    return {result.scenario: result.judgements for result in results}


@pytest.fixture
def judgement(request, judgements):
    scenario, variant = trial_of(request.node)
    return judgements[scenario][str(variant)]


@pytest.mark.parametrize("fix", WITNESSES)
@pytest.mark.runs(trial=without)
@pytest.mark.job
@pytest.mark.sample(fix=SAMPLED_FIXES)
def test_each_fix_is_needed(fix, judgement, release):
    assert has_fault(fix, release)
    _, outcome, reason = WITNESSES[fix]
    assert str(judgement).startswith(outcome) and reason in judgement.detail, judgement


@pytest.mark.parametrize("fix", [fix for fix in WITNESSES if "silent" in WITNESSES[fix][1]])
@pytest.mark.runs(trial=without)
@pytest.mark.job
@pytest.mark.sample(fix=SAMPLED_FIXES)
def test_the_guard_and_parity_catch_what_the_docs_say(fix, judgement):
    CAUGHT[fix].check(judgement.guard * judgement.alarm, judgement.cause)
    assert judgement.alarm or judgement.cause != "lost-state"


@pytest.mark.runs(trial=lambda: (COLLIDING, without("param-groups-collide")[1]))
@pytest.mark.job
def test_groups_that_collide_silently_are_caught(judgement):
    CAUGHT["param-groups-collide"].check(judgement.guard, judgement.cause)


def test_the_docs_list_every_silent_fault():
    assert {fix.name for fix in FIXES if "silent" in fix.symptom.lower()} - {"guard"} <= set(CAUGHT)


@pytest.mark.parametrize("scenario", SAVED_BY_STOCK)
@pytest.mark.runs(trial=lambda scenario: (SCENARIOS[scenario], Variant("all", "")))
@pytest.mark.job
@pytest.mark.sample(scenario=["offload-fully", "precise-fully", "new-lr"])
def test_we_resume_what_stock_saved(scenario, judgement):
    assert judgement == Judgement("exact")
    assert [" not verified" in line for line in judgement.guard] == [True]


@pytest.mark.parametrize("scenario", RESUMED_BY_STOCK)
@pytest.mark.runs(trial=lambda scenario: (SCENARIOS[scenario], Variant("", "all")))
@pytest.mark.job
@pytest.mark.sample(scenario=["shared-metadata", "offload-fully", "buckets-fully"])
def test_stock_reads_what_we_saved(scenario, judgement):
    assert judgement.outcome == RESUMED_BY_STOCK[scenario]


@pytest.mark.job
@pytest.mark.full("it imports Megatron four times")
def test_ranks_that_cannot_be_forked(tmp_path):
    trial = Trial(SCENARIOS["native"], {"fixed": Variant("", "")})
    (result,) = run_trials([trial], tmp_path, count_gpus(), may_fork=False)
    assert result.judgements["fixed"] == Judgement("exact")


@pytest.mark.parametrize("row", SWEEP_SAMPLE, ids=lambda row: row.name)
@pytest.mark.runs(trial=lambda row: (row, Variant("", "")))
@pytest.mark.job
@pytest.mark.sample(row=sorted(SWEEP_SAMPLE, key=lambda row: row.ranks)[:2])
def test_a_sample_of_the_sweep(row, judgement):
    assert judgement == Judgement("exact")


def test_the_sweep_is_seeded_and_covers_every_possible_pair():
    covered = {pair for row in SWEEP for pair in pairs(row.name.split("-"))}
    assert covered == {pair for row in possible_rows() for pair in pairs(row)}
    assert sweep() == SWEEP
