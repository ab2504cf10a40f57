"""The fused scenarios on the classes that give an empty parameter group no step."""

import os
import sys
from unittest import mock

import pytest
from expectations import expected_outcome
from support import parameters, selected

from megatron_ckpt_fix.selftest.request import Trial, Variant
from megatron_ckpt_fix.selftest.runner import count_gpus, run_trials
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from tools.releases import OLDER_TRANSFORMER_ENGINE, unpack

pytestmark = [
    pytest.mark.release,
    pytest.mark.job,
    pytest.mark.network,
    pytest.mark.full("it runs most scenarios twice more"),
]
FUSED = [name for name, scenario in SCENARIOS.items() if scenario.adam == "fused"]
# Apex has no precision-aware mode.
FOR_APEX = [name for name in FUSED if not SCENARIOS[name].precision_aware]


def results_with(request, folders):
    """Of the scenarios that the selected tests ask this fixture for."""
    names = [parameters(test)["scenario"] for test in selected(request, request.fixturename)]
    trials = [Trial(SCENARIOS[name], {"fixed": Variant("", "")}) for name in names]
    scratch = request.getfixturevalue("tmp_path_factory").mktemp("selftest")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, folders)]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        return {each.scenario.name: each for each in run_trials(trials, scratch, count_gpus())}


@pytest.fixture(scope="module")
def on_older_engine(request):
    return results_with(request, [unpack(sys.executable, OLDER_TRANSFORMER_ENGINE)])


@pytest.fixture(scope="module")
def on_stand_in(request):
    return results_with(request, [])


def check(result, release, adam):
    fixed = result.judgements["fixed"]
    assert (fixed.outcome, fixed.alarm) == (expected_outcome(result.scenario.name, release), False)
    assert result.adam.startswith(adam)


@pytest.mark.parametrize("scenario", FUSED)
def test_an_older_transformer_engine(scenario, on_older_engine, release):
    check(on_older_engine[scenario], release, "Transformer Engine's")


@pytest.mark.parametrize("scenario", FOR_APEX)
def test_the_stand_in_for_apex(scenario, on_stand_in, release):
    check(on_stand_in[scenario], release, "a stand-in")
