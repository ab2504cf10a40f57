"""`selftest all`, on the installed Megatron."""

import json

import pytest
from expectations import NEED_AN_OLDER_ADAM, SAMPLED_SCENARIOS, expected_outcome, outcome_on_stock

from megatron_ckpt_fix.selftest.scenarios import SCENARIOS

pytestmark = [
    pytest.mark.sample(scenario=SAMPLED_SCENARIOS),
    pytest.mark.release,
    pytest.mark.parametrize("scenario", SCENARIOS),
    pytest.mark.job,
    pytest.mark.network,
]


@pytest.fixture(scope="module")
def rows(kept):
    return {row["name"]: row for row in json.loads((kept / "report.json").read_text())["scenarios"]}


def test_exact_with_the_fixes_and_no_false_alarm(scenario, rows, release):
    fixed = rows[scenario]["fixed"]
    assert (fixed["outcome"], fixed["alarm"]) == (expected_outcome(scenario, release), False)
    if fixed["outcome"] == "exact" and SCENARIOS[scenario].format != "legacy":
        (line,) = fixed["guard"]
        assert "resume verified: " in line or "weights-only load verified: " in line


def test_stock_fails_all_but_the_control(scenario, rows, release):
    if release != "0.16.1":
        pytest.skip("other releases lack some faults, as the next test records")
    expected = ("exact",) if scenario in ("control", *NEED_AN_OLDER_ADAM) else ("crash", "drift")
    assert rows[scenario]["stock"]["outcome"] in expected


def test_stock_does_what_the_docs_say(scenario, rows, release):
    assert rows[scenario]["stock"]["outcome"] == outcome_on_stock(scenario, release)
