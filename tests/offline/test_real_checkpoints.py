"""The four commands, on what the installed Megatron has saved with the fixes and without."""

import math
import re
import shutil

import pytest
import torch
from commands import differences, findings, refusal, report
from expectations import SAMPLED_SCENARIOS, at_least
from states import common
from support import Jobs

from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from tools.synthetic import write

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]

EXPECTED_NOTES = (
    "holds no optimizer state",
    "only their low 16 bits are stored",
    "dp_zero_gather_scatter does not show",
    "With the fixes, it loads either way",
    "so a load needs the fixes",
)


@pytest.fixture(scope="module")
def saved(kept):
    def find(scenario, saver="fixed"):
        (folder,) = kept.glob(f"checkpoint-{scenario}.{saver}.*")
        return folder

    return find


@pytest.fixture(scope="module")
def jobs(kept, tmp_path_factory, transformer_engine):
    folder = tmp_path_factory.mktemp("jobs")
    with Jobs("offline_jobs.py", folder, kept, path=[transformer_engine]) as jobs:
        yield jobs


def finished(kept, saver):
    found = [path.parent for path in kept.glob(f"checkpoint-*.{saver}.*/metadata.json")]
    assert len(found) >= 15
    return found


@pytest.mark.reads(*SCENARIOS)
def test_no_finding_in_what_we_saved(kept):
    for folder in finished(kept, "fixed"):
        found = report("check", folder)
        assert found["findings"] == [], folder
        # Each stage updates its copy of a tied embedding, one on the host and one on the device.
        copies = ["copies of a replicated"] * bool(re.search("offload.*pp2", folder.name))
        for note in found["notes"]:
            assert any(text in note for text in (*EXPECTED_NOTES, *copies)), folder


@pytest.mark.reads(*SCENARIOS)
def test_the_faults_in_what_stock_saved_and_no_others(kept, release, is_sample):
    expected = {"overlap-dp2": ["stale-weights"]}
    if at_least(release, "0.15.3") and not at_least(release, "0.20.1"):
        expected["buckets-fully"] = ["shifted-optimizer-state"]
    if not at_least(release, "0.20.1"):
        expected["cached-plan"] = ["optimizer-state-missing"]
    if not at_least(release, "0.19.2"):
        offloaded = (name for name in SCENARIOS if "offload" in name and "fully" in name)
        expected |= {name: ["optimizer-classes"] for name in offloaded}
    if not at_least(release, "0.15.3"):  # These then use the format that stands in for `fully`.
        offloaded = "native-offload", "offload", "offload-half-tp2", "offload-zero"
        expected |= {name: ["optimizer-classes"] for name in offloaded}
        expected["offload-zero"].append("step-lost")
    if at_least(release, "0.14.0"):
        expected["frozen-first-stage-undistributed"] = ["stages-differ"]
    else:
        expected |= {name: ["stages-differ"] for name in ("late-experts", "native-late-experts")}
    found = {
        folder.name.removeprefix("checkpoint-").split(".")[0]: list(kinds)
        for folder in finished(kept, "stock")
        if (kinds := findings(folder))
    }
    if is_sample:
        expected = {name: kinds for name, kinds in expected.items() if name in SAMPLED_SCENARIOS}
    assert found == expected


@pytest.mark.parametrize(
    ("scenario", "kind", "format", "steps", "resumes_on", "ranks"),
    [
        ("native-dp2", "torch's AdamW", "dp_reshardable", [4], "other-data-parallel-sizes", 2),
        ("precise-fully", "FusedAdam", "fully_reshardable", [4], "any", 1),
        ("offload-fully", "Adam with CPU offload", "fully_reshardable", [4], "any", 1),
        ("new-lr", "torch's AdamW", None, [4], "any", 1),
        ("sgd", "SGD", None, [], "any", 1),
    ],
)
@pytest.mark.sample(scenario=SAMPLED_SCENARIOS)
def test_inspect(saved, release, scenario, kind, format, steps, resumes_on, ranks):
    if format and not at_least(release, "0.15.3"):
        format, resumes_on = "fully_sharded_model_space", "any"
    found = report("inspect", saved(scenario))
    rates = [pytest.approx(0.01 * (1 + math.cos(math.pi * 2 / 14)) / 2)]
    expected = {"kinds": [kind], "format": format, "steps": steps, "learning_rates": rates}
    assert found["optimizer"] == expected
    assert (found["resumes_on"], found["writing_ranks"]) == (resumes_on, ranks)
    assert found["resumes_with_fixes_on"] == "any"
    files = [*saved(scenario).glob("*.distcp"), *saved(scenario).glob("common.pt")]
    assert sum(found["bytes"].values()) == sum(file.stat().st_size for file in files)


@pytest.mark.reads("offload-fully")
def test_inspect_names_the_classes(saved):
    assert (
        "torch.optim.adamw.AdamW" in report("inspect", saved("offload-fully", "stock"))["classes"]
    )
    assert "torch.optim.adamw.AdamW" not in report("inspect", saved("offload-fully"))["classes"]


@pytest.mark.reads("control")
def test_stock_and_the_fixes_save_the_same_but_for_the_padding(saved, release):
    found = report("diff", saved("control", "stock"), saved("control"))
    assert (found["status"], found["differences"]) == (0, [])
    assert (found["padding"] > 0) == at_least(release, "0.15.3")


def test_the_reader_sees_what_megatron_loads(jobs, release, tmp_path):
    loaded = torch.load(jobs["tp2.pt"])
    if not at_least(release, "0.15.3"):  # Megatron stores its flattened moments in another shape.
        loaded = {key: value for key, value in loaded.items() if not key.startswith("optimizer.")}
    found = report("diff", jobs["tp2"], write(tmp_path / "whole", loaded, common()))
    assert found["elements"] == sum(tensor.numel() for tensor in loaded.values())
    assert not loaded.keys() & {each["key"] for each in found["differences"]}


def test_equal_across_tensor_and_pipeline_layouts(jobs):
    assert differences(jobs["tp2"], jobs["pp2"], "--ignore", "random") == {}


def test_equal_across_data_parallel_sizes_but_for_each_ranks_own(jobs):
    found = report("diff", jobs["gated"], jobs["gated-dp1"])
    assert (found["status"], found["differences"]) == (2, [])
    assert found["not_compared"] == [
        "random is kept for 3 ranks in A and for 1 in B. To leave it out, add --ignore random"
    ]


@pytest.mark.usefixtures("reshardable_formats")
@pytest.mark.reads("offload", "offload-fully")
def test_two_formats_of_one_run_are_equal(saved):
    found = report("diff", saved("offload"), saved("offload-fully"))
    assert found["status"] == 0 and "and fully_reshardable in B" in found["notes"][0]


@pytest.mark.usefixtures("reshardable_formats")
@pytest.mark.reads("offload", "offload-gathered")
@pytest.mark.full("it needs a scenario of its own")
def test_formats_that_cannot_be_compared(saved):
    found = report("diff", saved("offload"), saved("offload-gathered"))
    (reason,) = found["not_compared"]
    assert (
        "and dp_zero_gather_scatter in B" in reason
        and found["status"] != 0
        and found["tensors"] > 0
    )
    assert not [each for each in found["differences"] if "optimizer." in each["key"]]


@pytest.mark.reads("overlap-dp2", "offload-fully")
def test_stock_resumes_the_repaired_copies(jobs, release):
    assert jobs["overlap-dp2"]["resumes"] == ["drift", "exact"]
    before, after = jobs["offload-fully"]["resumes"]
    assert after == "exact"  # As from a checkpoint that never named a class.
    is_restricted = at_least(release, "0.14.0") and not at_least(release, "0.19.2")
    assert "Weights only load" in before if is_restricted else before == "exact"


def test_rebuilt_weights_are_those_of_a_healthy_save(jobs, tmp_path):
    """With a gated MLP, whose halves are stored apart, and three ranks, which cut parameters."""
    assert list(findings(jobs["gated-stale"])) == ["stale-weights"]
    assert differences(jobs["gated-stale"], jobs["gated"])
    assert report("repair", jobs["gated-stale"], tmp_path / "out")["status"] == 0
    assert differences(tmp_path / "out", jobs["gated"]) == {}


@pytest.mark.reads("overlap-dp2")
def test_upstreams_manifest_is_checked(jobs, release, tmp_path):
    copy = shutil.copytree(jobs["overlap-dp2"]["copy"], tmp_path / "copy")
    assert findings(copy) == {}
    with (copy / "metadata.json").open("a") as file:
        file.write(" ")
    assert list(findings(copy)) == ["manifest-mismatch"] * at_least(release, "0.17.1")


@pytest.mark.usefixtures("reshardable_formats")
@pytest.mark.reads("buckets-fully")
def test_shifted_state_is_not_taken_for_stale_weights(saved, release, tmp_path):
    source = saved("buckets-fully", "stock")
    found = report("repair", source, tmp_path / "out")
    lost = [] if at_least(release, "0.20.1") else ["shifted-optimizer-state"]
    assert ([each["kind"] for each in found["findings"]], found["repaired"]) == (lost, [])
    assert differences(source, tmp_path / "out") == {}


@pytest.mark.reads("native-legacy")
@pytest.mark.full("it needs a scenario of its own")
def test_the_selftests_own_legacy_files_are_no_checkpoint(saved):
    assert "is not a checkpoint" in refusal("check", saved("native-legacy"))
