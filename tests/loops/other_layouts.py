"""The loops' default format, resumed on another layout with no option but those of the layout."""

import pytest
from expectations import at_least
from recovery import contents, copy, error_of, requeue
from resumes import FIXED, STOCK, verified_in

# For each word of a layout, Megatron-LM's options and Bridge's.
WORDS = {
    "fully": (
        "--dist-ckpt-optim-fully-reshardable",
        "checkpoint.dist_ckpt_optim_fully_reshardable=True",
    ),
    "tp2": (  # The vocabulary keeps its 128 rows.
        "--tensor-model-parallel-size 2 --make-vocab-size-divisible-by 64",
        "model.tensor_model_parallel_size=2 model.make_vocab_size_divisible_by=64",
    ),
    "padded-tp2": ("--tensor-model-parallel-size 2", "model.tensor_model_parallel_size=2"),
    "pp2": ("--pipeline-model-parallel-size 2", "model.pipeline_model_parallel_size=2"),
    "deep": ("--num-layers 4", "model.num_layers=4"),
    "virtual": (
        "--num-layers-per-virtual-pipeline-stage 1",
        "model.virtual_pipeline_model_parallel_size=2 model.batch_p2p_comm=False",
    ),
    "moe": (
        "--num-experts 4 --disable-bias-linear",
        "model.num_moe_experts=4 model.add_bias_linear=False",
    ),
    "ep2": ("--expert-model-parallel-size 2", "model.expert_model_parallel_size=2"),
    "dp2": ("", ""),
    "buckets": (
        "--overlap-grad-reduce --ddp-bucket-size 1000",
        "ddp.overlap_grad_reduce=True ddp.bucket_size=1000",
    ),
    "parallel-load": ("--ckpt-fully-parallel-load", "checkpoint.fully_parallel_load=True"),
    "strict": (
        "--dist-ckpt-strictness raise_unexpected",
        "checkpoint.dist_ckpt_strictness='raise_unexpected'",
    ),
}
CHANGES = [
    ("", "tp2"),
    ("", "pp2"),
    ("tp2", "pp2 strict"),
    ("pp2", "dp2 parallel-load"),
    ("", "buckets"),
    ("deep pp2", "deep pp2 virtual"),
    ("moe ep2", "moe dp2"),
    ("moe dp2", "moe ep2"),
    ("moe ep2", "moe pp2"),
]


def run(loop, layout, source=None, disable=FIXED):
    """Steps 1 to 6, or 4 to 6 from the checkpoint of another run."""
    words = layout.split()
    label = "-".join(["layout", *words, *[disable] * bool(disable)])
    options = [option for word in words for option in WORDS[word][loop.is_bridge].split()]
    if source:
        label += f"-from-{source}"
        options += "--load", str(loop.runs.folder_of(source)), "--ckpt-step", "3"
    ranks = 2 ** sum(word.endswith("2") for word in words)
    return loop.run(label, *options, disable=disable, ranks=ranks)


def resume_like_the_reference(loop, first, second):
    sources = run(loop, first), run(loop, f"{first} fully")
    mapped, reference = (run(loop, second, source) for source in sources)
    assert loop.steps(mapped) == loop.steps(reference) and len(loop.steps(mapped)[0]) == 3
    assert any("is mapped" in note for note in loop.runs.ranks(mapped)[0]["notes"])
    return mapped


class OtherLayouts:
    """Needs the fixture `loop`, a `Launches`."""

    @pytest.mark.parametrize(("first", "second"), CHANGES)
    @pytest.mark.sample(second=["pp2"])
    def test_the_steps_are_those_after_fully_reshardable(self, loop, release, first, second):
        if {"moe", "deep"} & {*first.split()} and not at_least(release, "0.19.2"):
            pytest.skip("the examples build such a model only on later releases")
        mapped = resume_like_the_reference(loop, first, second)
        assert loop.runs.warnings(mapped) == []
        verdict = loop.runs.ranks(mapped)[0]["notes"][-1]
        assert {"steps", "group settings", "position", "data", "settings"} <= verified_in(verdict)

    @pytest.mark.full("it needs runs of its own")
    def test_another_padding_of_the_vocabulary_is_the_only_warning(self, loop):
        mapped = resume_like_the_reference(loop, "", "padded-tp2")
        (warning,) = loop.runs.warnings(mapped)
        assert "padded to 256 tokens, was 128" in warning and warning.endswith("[settings]")

    @pytest.mark.full("it needs runs of its own")
    def test_stock_refuses_another_layout(self, loop):
        refused = run(loop, "pp2", run(loop, ""), STOCK)
        assert "not supported for DistributedOptimizer" in loop.runs.result(refused)

    @pytest.mark.full("it needs runs of its own")
    def test_a_refusal_is_not_taken_for_damage(self, loop):
        folder = copy(loop, run(loop, "", disable="buckets-unmapped"), "layout-recovering")
        before, options = contents(folder), WORDS["buckets"][loop.is_bridge].split()
        assert "has no map" in error_of(loop, requeue(loop, "layout-recovering", folder, *options))
        assert contents(folder) == before

    @pytest.mark.parametrize("layout", ["pp2", "buckets"])  # The loop's check, and the load's.
    @pytest.mark.sample(layout=["pp2"])
    def test_a_checkpoint_without_a_map_is_refused(self, loop, layout):
        source = run(loop, "", disable="buckets-unmapped")
        error = error_of(loop, run(loop, layout, source))
        assert "has no map" in error and "`megatron-ckpt-fix convert " in error, error
