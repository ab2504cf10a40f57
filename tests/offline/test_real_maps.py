"""Inference, `diff` and `inspect`, against the maps and the loads of the installed Megatron."""

from pathlib import Path

import pytest
from commands import differences, findings, report
from expectations import at_least
from support import Jobs

from megatron_ckpt_fix.offline.masters.inference import NotInferred, infer_maps
from megatron_ckpt_fix.offline.reader.checkpoint import Checkpoint
from megatron_ckpt_fix.offline.reader.saved_maps import saved_maps
from megatron_ckpt_fix.offline.workers import Team

pytestmark = [
    pytest.mark.release,
    pytest.mark.job,
    pytest.mark.network,
    pytest.mark.usefixtures("reshardable_formats"),
]

STOCK, FIXED = "all", ""
QWEN = {"shape": {"qwen": True, "kv_heads": 2}}
EXPERTS = QWEN | {"experts": True, "expert_count": 4}
OFFLOAD = {"offload": 0.5, "precision_aware": True}
LAYOUTS = {
    "tp2": QWEN | {"tp": 2},
    "tied": {"tp": 2, "pp": 2, "tied": True, "shape": {"gated": True}},
    "virtual": {"pp": 2, "virtual": 2, "shape": {"layers": 4}},
    "buckets": {"dp": 3, "bucket_size": 1000, "special": "fp32"},
    "instances": QWEN | {"dp": 4, "instances": 2},
    "experts": EXPERTS | {"dp": 2},
    "experts-tp2": EXPERTS | {"dp": 2, "tp": 2, "expert_tp": 1},
    "whole-experts-tp2": EXPERTS | {"tp": 2, "whole_experts": True},
    "late-experts": EXPERTS | {"dp": 2, "pp": 2, "late_experts": True},
    "frozen": {"special": "frozen", "precision": "fp16"},
    "fp32": {"precision": "fp32", "special": "unused"},
    "offload": OFFLOAD | {"pp": 2, "tied": True, "precision": "fp16"},
    "precise": {"precision_aware": True, "remainders": False, "dp": 2},
    "remainders": {"precision_aware": True},
}
# After which steps nothing can decide. A frozen bias could be a norm's, and both are zeros.
REFUSED = {"frozen": ["0"], "remainders": ["0", "1", "4"]}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, transformer_engine):
    with Jobs("map_jobs.py", tmp_path_factory.mktemp("jobs"), path=[transformer_engine]) as jobs:
        yield jobs


def done(answer):
    assert "error" not in answer, answer["error"]
    return answer


def runs_of(maps):
    return {(shard.shard, run._replace(group=None)) for shard in maps for run in shard.runs}


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.sample(name=["tp2"])
def test_the_inferred_maps_are_the_saved_ones(jobs, release, name):
    # Older releases cannot save in that way with numpy 2.
    habit = "fully parallel" if name == "instances" and at_least(release, "0.16.1") else ""
    refused = []
    for steps, folder in sorted(done(jobs["train", FIXED, LAYOUTS[name], habit]).items()):
        checkpoint = Checkpoint(Path(folder))
        assert findings(folder) == {}
        try:
            assert runs_of(infer_maps(checkpoint, Team())) == runs_of(saved_maps(checkpoint))
        except NotInferred:
            refused.append(steps)
    assert refused == REFUSED.get(name, [])


@pytest.mark.parametrize("format", ["dp_reshardable", "fully_reshardable"])
@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("tp2", QWEN),
        ("experts", EXPERTS | {"pp": 2}),
        ("offload", LAYOUTS["offload"] | {"pp": 1}),
        ("remainders", LAYOUTS["remainders"] | {"tp": 2}),
    ],
)
@pytest.mark.sample(name=["tp2"], format=["fully_reshardable"])
def test_state_that_was_carried_to_another_layout_is_equal(jobs, name, other, format):
    saved = done(jobs["train", FIXED, LAYOUTS[name], ""])
    carried = done(jobs["carry", FIXED, other, saved["4"], format])["again"]
    found = report("diff", saved["4"], carried)
    assert (found["differences"], found["not_compared"]) == ([], [])
    changed = differences(saved["1"], carried)
    assert "optimizer.state.exp_avg.decoder.final_layernorm.weight" in changed
    assert any(key.endswith(").step") and each["b"] == "4" for key, each in changed.items())


@pytest.mark.full("it runs many jobs")
@pytest.mark.parametrize(
    ("saver", "habit", "with_fixes"),
    [(FIXED, "", "any"), (STOCK, "", None), (FIXED, "no entries", None)],
)
def test_it_resumes_where_inspect_says(jobs, saver, habit, with_fixes):
    folder = done(jobs["train", saver, LAYOUTS["tp2"], habit])["4"]
    found, bound = report("inspect", folder), "other-data-parallel-sizes"
    assert (found["resumes_on"], found["resumes_with_fixes_on"]) == (bound, with_fixes or bound)
    for loader, claim in ((STOCK, found["resumes_on"]), (FIXED, found["resumes_with_fixes_on"])):
        done(jobs["carry", loader, LAYOUTS["tp2"] | {"dp": 2}, folder])
        assert ("error" not in jobs["carry", loader, QWEN, folder]) == (claim == "any")


@pytest.mark.full("it needs stock's save")
def test_stocks_state_is_compared_through_inference(jobs):
    ours, stocks = (done(jobs["train", saver, LAYOUTS["tp2"], ""])["4"] for saver in (FIXED, STOCK))
    found = report(
        "diff", stocks, done(jobs["carry", FIXED, QWEN, ours, "fully_reshardable"])["again"]
    )
    assert found["status"] == 0 and "compared by model tensor" in found["notes"][0]
