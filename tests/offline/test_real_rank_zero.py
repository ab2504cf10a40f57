"""Real saves in which rank 0's optimizer is unlike the others'. Leaks are in tests/fixes."""

import sys

import pytest
from commands import findings, report
from expectations import at_least
from support import Jobs

from megatron_ckpt_fix.selftest.scenarios import FULLY
from tools.releases import OLDER_TRANSFORMER_ENGINE, unpack

pytestmark = [
    pytest.mark.release,
    pytest.mark.job,
    pytest.mark.network,
    pytest.mark.full("it trains on four ranks, with another Transformer Engine"),
]

STOCK, FIXED = "all", ""
EXPERTS = {"format": FULLY, "dp": 2, "experts": True}
LATE = EXPERTS | {"pp": 2, "late_experts": True}


@pytest.fixture(scope="module")
def jobs():
    engine = unpack(sys.executable, OLDER_TRANSFORMER_ENGINE)
    with Jobs("resume_jobs.py", "fused", path=[engine]) as jobs:
        yield jobs


def test_no_experts_on_the_first_stage(jobs, release, tmp_path):
    saved, out = jobs["save", LATE, STOCK, str(tmp_path / "saved")], str(tmp_path / "out")
    if release == "0.14.0":  # It alone copies a chain's step into the empty groups too.
        assert (jobs["resume", LATE, STOCK, saved], findings(saved)) == ("exact", {})
        return
    assert jobs["resume", LATE, STOCK, saved] != "exact"
    assert report("inspect", saved)["resumes_on"] == "none"
    if at_least(release, "0.14.0"):
        assert list(findings(saved)) == ["step-missing"]
        assert report("repair", saved, out)["status"] == 0
        assert jobs["resume", LATE, STOCK, out] == "exact"
        assert jobs["resume", LATE, FIXED, out] == "exact"
    else:
        assert [each["kind"] for each in report("repair", saved, out)["findings"]] == [
            "stages-differ"
        ]
    assert findings(jobs["save", LATE, FIXED, str(tmp_path / "fixed")]) == {}


def test_a_first_stage_that_trains_nothing(jobs, release, tmp_path):
    if not at_least(release, "0.14.0"):
        pytest.skip("that release cannot save it")
    options = {"format": FULLY, "pp": 2, "trained": "late"}
    assert list(findings(jobs["save", options, STOCK, str(tmp_path / "stock")])) == ["step-lost"]
    assert findings(jobs["save", options, FIXED, str(tmp_path / "fixed")]) == {}


@pytest.mark.parametrize("side", ["with", "without"])
def test_stock_loads_only_where_inspect_says(jobs, side, tmp_path):
    options = EXPERTS | {"whole_experts": side == "without"}
    saved = jobs["save", options, STOCK, str(tmp_path / "saved")]
    assert findings(saved) == {}
    assert report("inspect", saved)["resumes_on"] == f"{side}-expert-parallelism"
    other, moved = EXPERTS | {"whole_experts": side == "with"}, str(tmp_path / "moved")
    assert jobs["move", other, STOCK, saved, moved] != moved
    assert jobs["move", other, FIXED, saved, moved] == moved
