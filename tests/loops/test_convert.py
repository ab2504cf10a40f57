"""Stock Megatron-LM and Megatron-Bridge resume a converted checkpoint on another layout."""

import importlib.util
import json

import pytest
from launches import Launches
from resumes import FIXED, STOCK, Runs
from support import command

LOOPS = {
    "megatron_lm_pretrain.py": "megatron.training.training",
    "bridge_pretrain.py": "megatron.bridge.training.train",
}
# By whether it is Bridge.
TWO_WAY = ("--tensor-model-parallel-size", "2"), ("model.tensor_model_parallel_size=2",)
FULLY = (
    ("--dist-ckpt-optim-fully-reshardable",),
    ("checkpoint.dist_ckpt_optim_fully_reshardable=True",),
)
WITHOUT_OPTIMIZER = ("--no-load-optim",), ("checkpoint.load_optim=False",)


@pytest.fixture(scope="module")
def loop(tmp_path_factory, transformer_engine):
    """Bridge's where that is on the path. Stock cannot load the state of torch's own Adam."""
    is_bridge = bool(importlib.util.find_spec("megatron.bridge"))
    script, module = list(LOOPS.items())[is_bridge]
    with Runs(
        script, module, "fused", tmp_path_factory.mktemp("runs"), [transformer_engine]
    ) as runs:
        yield Launches(runs, is_bridge)


def saved(loop, label, *words, disable=FIXED):
    """A run's folder, with iteration 3 of a job on two tensor-parallel ranks."""
    words = *TWO_WAY[loop.is_bridge], *words
    return loop.runs.folder_of(loop.run(label, *words, disable=disable, ranks=2, exit_interval=3))


def converted(source, *flags):
    output = source.with_name("-".join([source.name, "converted", *flags]))
    if not output.exists():
        done = command("convert", source, output, *flags)
        assert done.returncode == 0, done.stdout + done.stderr
    return output


def resumed(loop, source, *words, disable=STOCK, option="load"):
    """The label of a run on one rank."""
    label = "-".join([source.name, "by", disable, option, *words])
    return loop.run(label, *words, disable=disable, **{option: source})


@pytest.mark.parametrize("saver", [FIXED, STOCK], ids=["fixed", "stock"])
@pytest.mark.sample(saver=[FIXED])
def test_stock_resumes_it_as_from_its_own_fully_reshardable(loop, saver):
    source = saved(loop, f"buckets-{saver}", disable=saver)
    real = saved(loop, f"real-{saver}", *FULLY[loop.is_bridge], disable=saver)
    assert "not supported for DistributedOptimizer" in loop.runs.result(resumed(loop, source))
    (steps,) = loop.steps(resumed(loop, converted(source)))
    assert len(steps) == 3 and [steps] == loop.steps(resumed(loop, real))
    found = json.loads(command("diff", converted(source), real, "--json").stdout)
    settings = "args", "run_config", "content_metadata.distrib_optim_fully_reshardable_mem"
    assert [d for d in found["differences"] if not any(s in d["key"] for s in settings)] == []


@pytest.mark.full("it needs a further job")
def test_the_guard_verifies_it_on_the_layout_that_saved_it(loop):
    source, words = saved(loop, "buckets-"), TWO_WAY[loop.is_bridge]
    label = loop.run("same-layout", *words, ranks=2, load=converted(source))
    assert "resume verified: iteration 3, " in loop.runs.note(label)
    assert loop.is_exact(label, loop.run("straight", *words, ranks=2), first=4)


@pytest.mark.parametrize("disable", [STOCK, FIXED], ids=["stock", "fixed"])
@pytest.mark.full("each needs four further jobs")
def test_the_weights_alone_start_a_run_as_the_whole_does(loop, disable):
    source = saved(loop, "buckets-")
    alone = converted(source, "--weights-only")
    for words, option, count in (
        (WITHOUT_OPTIMIZER[loop.is_bridge], "load", 3),
        ((), "pretrained_checkpoint", 6),
    ):
        runs = [resumed(loop, s, *words, disable=disable, option=option) for s in (alone, source)]
        assert loop.steps(runs[0]) == loop.steps(runs[1]) and len(loop.steps(runs[0])[0]) == count
        assert not [each for each in loop.runs.warnings(runs[0]) if "[state]" in each]
