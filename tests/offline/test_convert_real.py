"""`convert` on real jobs' saves, judged by the same job's own `fully_reshardable` save."""

import json
import shutil
from pathlib import Path

import pytest
from commands import differences, refusal, report
from expectations import at_least, outcome_on_stock
from support import Jobs

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.usefixtures("reshardable_formats")]

STOCK, FIXED = "all", ""
FLAT_SAMPLE = Path(__file__).parents[1] / "samples" / "model-space-0.15.3"
QWEN = {"shape": {"qwen": True, "kv_heads": 2}}
MOE = {"experts": True, "expert_count": 4}
OFFLOAD = {"offload": 0.5, "precision_aware": True}
FOUR_LAYERS = {"shape": {"layers": 4}}
# The model and the optimizer, the layout that saves, and the one that resumes.
CASES = {
    "gated": (QWEN, {"tp": 2}, {"dp": 2}),
    "buckets": (QWEN, {"dp": 3, "bucket_size": 1000}, {"tp": 2}),
    # With the usual size, stock's own save fails: its padding overruns the bucket.
    "tied": ({"tied": True, "shape": {"hidden": 64}}, {"pp": 2}, {"tp": 2}),
    "virtual": (FOUR_LAYERS, {"pp": 2, "virtual": 2}, {}),
    "padded": ({"shape": {"vocabulary": 100, "padding": 24}}, {"tp": 2}, {}),
    "experts": (MOE, {"dp": 2}, {"dp": 4}),
    "late-experts": (MOE | {"late_experts": True}, {"dp": 2, "pp": 2}, {"dp": 2}),
    "frozen-experts": (MOE | {"trained": "dense"}, {"dp": 2}, {"dp": 4}),
    "frozen-stage": ({"trained": "late"}, {"pp": 2}, {}),
    "loss-scale": ({"precision": "fp16"}, {"pp": 2}, {"tp": 2}),
    "mixed-types": ({"special": "fp32"}, {"tp": 2}, {"pp": 2}),
    "decoupled": ({"decoupled_lr": True}, {"pp": 2}, {}),
    "whole-masters": ({"precision_aware": True, "remainders": False}, {"tp": 2}, {}),
    "remainders": ({"precision_aware": True}, {"tp": 2}, {}),
    "offload": (OFFLOAD, {"tp": 2}, {}),
    "offload-plain": ({"offload": 1.0}, {"tp": 2}, {}),
}
# Stock Megatron has faults with these, whichever `fully_reshardable` checkpoint it is given.
NEED_THE_FIXES = ("remainders", "offload-plain", "mixed-types", "frozen-stage")


class Work:
    def __init__(self, jobs, root):
        self.jobs, self.root = jobs, root

    def save(self, name, options, disable=FIXED):
        """Gives the folder with `saved`, and `real` in `fully_reshardable`."""
        done = self.jobs["save", str(self.root / name), options, disable]
        assert not isinstance(done, str), done
        return self.root / name

    def converted(self, folder, *flags):
        output = folder.with_name("-".join([folder.name, "converted", *flags]))
        if not output.exists():
            found = report("convert", folder, output, *flags)
            assert (found["status"], found["findings"]) == (0, []), found
        return output

    def resume(self, folder, options, disable):
        """Each rank's steps and messages, or the error."""
        return self.jobs["resume", str(folder), options, disable]

    def steps(self, folder, options, disable):
        ranks = self.resume(folder, options, disable)
        assert not isinstance(ranks, str), ranks
        return [rank["steps"] for rank in ranks]

    def is_verified(self, folder, options):
        said = self.resume(folder, options, FIXED)[0]["said"]
        assert not [line for line in said if "[state]" in line], said
        return any("resume verified" in line and "tensors, steps" in line for line in said)


@pytest.fixture(scope="module")
def work(tmp_path_factory, transformer_engine):
    root = tmp_path_factory.mktemp("converting")
    with Jobs("converting.py", root, "fused", path=[transformer_engine]) as jobs:
        yield Work(jobs, root)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample(case=["gated"])
def test_it_is_the_jobs_own_fully_reshardable_and_resumes_like_it(work, release, case):
    if case == "offload-plain" and at_least(release, "0.21.0"):
        pytest.skip("this release offloads only with the precision-aware optimizer")
    model, saving, loading = CASES[case]
    folder = work.save(case, model | saving)
    converted, real, job = work.converted(folder / "saved"), folder / "real", model | loading
    # Megatron leaves an empty dict where rank 0 has no parameters.
    assert [key for key in differences(converted, real) if not key.endswith(".param_state")] == []
    disable = FIXED if case in NEED_THE_FIXES else STOCK
    assert work.steps(converted, job, disable) == work.steps(real, job, disable)
    assert work.is_verified(converted, job) == (case != "padded")  # That changes the loss.


@pytest.mark.parametrize("case", ["gated", "buckets", "tied", "experts", "loss-scale", "offload"])
@pytest.mark.sample(case=["gated"])
def test_a_save_of_stock_gives_the_same(work, release, case):
    """Stock's own `fully_reshardable` may be shifted, so the fixed job's is the measure."""
    if case == "offload" and outcome_on_stock("offload", release) == "crash":
        pytest.skip("stock cannot save it")
    model, saving, _ = CASES[case]
    by_stock = work.save(f"{case}-stock", model | saving, STOCK) / "saved"
    assert not list(by_stock.glob("ckpt_*"))
    assert differences(work.converted(by_stock), work.save(case, model | saving) / "real") == {}


@pytest.mark.full("it needs a further job")
def test_stock_cannot_load_remainders_which_a_note_says(work, tmp_path):
    model, saving, _ = CASES["remainders"]
    folder = work.save("remainders", model | saving)
    (note,) = (
        each
        for each in report("convert", folder / "saved", tmp_path / "out")["notes"]
        if "store_param_remainders" in each
    )
    assert "with the fixes" in note
    assert "AssertionError" in work.resume(folder / "real", model, STOCK)


@pytest.mark.parametrize(
    ("saving", "loading", "choice"),
    [({"dp": 2}, {"whole_experts": True}, "no"), ({"whole_experts": True}, {"dp": 2}, "yes")],
)
@pytest.mark.full("each takes five jobs")
def test_stock_changes_to_or_from_expert_parallelism_if_that_is_asked(
    work, saving, loading, choice
):
    folder, job = work.save(f"to-{choice}", MOE | saving), MOE | loading
    assert isinstance(work.resume(folder / "real", job, STOCK), str)
    expected = work.steps(folder / "real", job, FIXED)
    converted = work.converted(folder / "saved", "--expert-parallel", choice)
    assert work.steps(converted, job, STOCK) == expected
    assert work.steps(converted, job, FIXED) == expected and work.is_verified(converted, job)
    assert work.steps(work.converted(folder / "saved"), job, FIXED) == expected
    again = work.converted(folder / "real", "--expert-parallel", choice)
    assert differences(again, converted) == {}


@pytest.mark.full("it needs a further import of Megatron")
def test_torchs_own_adam(tmp_path):
    with Jobs("converting.py", tmp_path, "native") as jobs:
        work = Work(jobs, tmp_path)
        folder = work.save("native", {"tp": 2})
        converted = work.converted(folder / "saved")
        assert differences(converted, folder / "real") == {}
        assert work.steps(converted, {}, FIXED) == work.steps(folder / "real", {}, FIXED)


@pytest.mark.parametrize("disable", [STOCK, FIXED])
@pytest.mark.sample(disable=[STOCK])
def test_the_weights_alone_load_as_from_the_whole(work, disable):
    model, saving, _ = CASES["gated"]
    saved = work.save("gated", model | saving) / "saved"
    alone, job = work.converted(saved, "--weights-only"), model | {"weights_only": True}
    assert work.steps(alone, job, disable) == work.steps(saved, job, disable)
    said = work.resume(alone, job, disable)[0]["said"]
    assert disable or any("load verified" in line for line in said), said


@pytest.mark.parametrize("case", ["gated", "tied", "experts", "remainders"])
def test_flattened_state_is_the_jobs_own_fully_reshardable(work, release, case):
    if at_least(release, "0.16.1"):
        pytest.skip("this release has no flattened tensors")
    model, saving, loading = CASES[case]
    flat = {"format": "fully_sharded_model_space", "dp": 2}
    folder = work.save(f"{case}-flat", model | saving | flat)
    converted, job = work.converted(folder / "saved"), model | loading
    assert differences(converted, folder / "real") == {}
    assert work.steps(converted, job, FIXED) == work.steps(folder / "real", job, FIXED)


def test_flattened_state_of_an_old_release_resumes_on_stock(work, tmp_path):
    options = json.loads((FLAT_SAMPLE / "job.json").read_text())
    saved = shutil.copytree(FLAT_SAMPLE / "saved", tmp_path / "saved")
    converted, job = work.converted(saved), {"shape": options["shape"]}
    assert work.steps(converted, job, STOCK) == work.steps(FLAT_SAMPLE / "real", job, STOCK)


@pytest.mark.full("it needs a further job")
def test_the_gathered_format_is_refused_but_for_its_weights(work):
    saved = work.save("gathered", {"format": "dp_zero_gather_scatter"}) / "saved"
    assert "saved as dp_zero_gather_scatter" in refusal("convert", saved, saved.with_name("out"))
    job = {"weights_only": True}
    alone = work.converted(saved, "--weights-only")
    assert work.steps(alone, job, STOCK) == work.steps(saved, job, STOCK)
