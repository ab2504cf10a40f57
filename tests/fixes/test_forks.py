"""Trees that have a repair of their own, or only seem to."""

import json
from types import SimpleNamespace

import pytest
from expectations import CORE_FIXES, has_fault
from forks import repair_in_disguise
from support import command, copy_megatron, in_job

from megatron_ckpt_fix.engine.fix import Replace
from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.patching import find_tree
from megatron_ckpt_fix.runtime.exact.buckets import with_empty_shares

BY_NAME = {fix.name: fix for fix in FIXES}
OPTIMIZER = "megatron/core/optimizer/distrib_optimizer.py"
SCHEDULER = "megatron/core/optimizer_param_scheduler.py"
# Run twice, these would do harm. So they look at the whole faulty passage.
STAND_BACK = {
    "fully-reshardable-shifted-state",
    "default-format-unsupported",
    "padding-only-shard",
    "template-without-is-loading",
    "save-overwrites-in-place",
}
# Between them, these run every insertion into megatron.core that a resume meets.
SCENARIOS = [
    "native-dp2",
    "native-offload-half-fully",
    "native-step-zero-legacy",
    "native-default-format",
    "shared-metadata",
    "offload-half-tied-pp2-dp2",
    "offload-plain-gathered",
    "offload-zero",
    "buckets-fully",
    "small-buckets-dp3",
    "overlap-dp2",
    "fp32-params",
    "precise-fully",
    "cached-plan",
    "decoupled-lr",
    "new-lr",
    "other-decay",
    "rollback",
    "late-experts",
    "expert-size-changes",
    "only-experts",
    "frozen-first-stage-undistributed",
]


@pytest.fixture(scope="module")
def fork(megatron_root, tmp_path_factory):
    def make(**options):
        root = copy_megatron(megatron_root, tmp_path_factory.mktemp("fork"))
        repair_in_disguise(root, CORE_FIXES, tmp_path_factory.mktemp("scratch"), **options)
        return root

    return make


@pytest.fixture(scope="module")
def with_their_insertions(fork):
    return fork(insertions_only=True)


@pytest.fixture(scope="module")
def with_all_their_repairs(fork):
    return fork()


@pytest.mark.parametrize("fix", CORE_FIXES, ids=lambda fix: fix.name)
def test_each_fix_on_its_own_repair_under_other_names(
    fix, with_their_insertions, with_all_their_repairs, megatron_root, release
):
    expected = "pending" if has_fault(fix.name, release) else "fixed-upstream"
    if fix.name in STAND_BACK:
        expected = "unrecognised"
    assert plan(fix, find_tree(with_their_insertions)).state.value == expected
    steps = plan(fix, find_tree(megatron_root)).steps
    if any(isinstance(step.change, Replace) for step in steps):
        assert plan(fix, find_tree(with_all_their_repairs)).state.value == "unrecognised"


@pytest.mark.job
@pytest.mark.network
def test_insertions_on_top_of_theirs_do_no_harm(
    with_their_insertions, transformer_engine, is_sample
):
    names = SCENARIOS[1:3] if is_sample else SCENARIOS
    done = command("selftest", *names, "--json", path=[with_their_insertions, transformer_engine])
    found = {row["name"]: row["fixed"] for row in json.loads(done.stdout)["scenarios"]}
    assert {name: (each["outcome"], each["alarm"]) for name, each in found.items()} == (
        dict.fromkeys(names, ("exact", False))
    ), found


def allocations_by_the_fork():
    from megatron_ckpt_fix.selftest.job import Job
    from megatron_ckpt_fix.selftest.scenarios import Scenario

    optimizer = Job(Scenario("test", "fused"), seed=1).optimizer.chained_optimizers[0]
    optimizer.asked = []
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    optimizer.sharded_state_dict({}, is_loading=True, metadata=metadata)
    return len(optimizer.asked)


@pytest.mark.job
def test_a_forks_own_allocation_for_a_load_still_runs(megatron_root, tmp_path):
    """As `--low-memory-resume` has it, which chooses the device."""
    file = copy_megatron(megatron_root, tmp_path) / OPTIMIZER
    stock = "(numel,), dtype=dtype, device=torch.cuda.current_device()"
    theirs = "(numel,), dtype=dtype, device=self.asked.append(numel) or 'cpu'"
    file.write_text(file.read_text().replace(stock, theirs))
    with in_job(__name__, path=[tmp_path]) as jobs:
        alone, fixed = jobs["allocations_by_the_fork"]
    assert fixed == alone > 0


def test_a_forks_filler_for_an_empty_share_is_not_taken_for_the_next_bucket():
    buckets = [{"param_map": {}}, {"param_map": {"weight": ...}}]
    optimizer = SimpleNamespace(gbuf_ranges=[{"bf16": buckets}])
    shares = [[{"padding": True}], [{"padding": False}]]
    assert with_empty_shares(optimizer, {0: {"bf16": shares}}) == {0: {"bf16": [[], shares[1]]}}


def state(fix, root, path, old, new):
    folder = find_tree(root)
    assert old in folder.read(path)
    folder.write(path, folder.read(path).replace(old, new))
    return plan(BY_NAME[fix], folder).state.value


SLICE = "state_ten = world_tensors[state_key][param_world_start:param_world_end]"
STEP = "self.step(increment=num_steps)"
SHIFTED = "fully-reshardable-shifted-state"


@pytest.mark.parametrize(
    ("fix", "path", "old", "new"),
    [
        (SHIFTED, OPTIMIZER, SLICE, SLICE.replace("start:", "start - pad:")),
        (SHIFTED, OPTIMIZER, SLICE, f"param_world_start -= pad; {SLICE}"),
        (SHIFTED, OPTIMIZER, "+= gbuf_world_numel_unpadded", "+= gbuf_world_numel"),
        (SHIFTED, OPTIMIZER, "in buffer.param_index_map.items():", "in buffer.unpadded.items():"),
        ("scheduler-adds-steps", SCHEDULER, STEP, f"num_steps -= self.num_steps\n        {STEP}"),
        ("mixed-dtype-index-mismatch", OPTIMIZER, "*shard_fp32_params_this_group,", "*in_order,"),
        ("param-groups-collide", OPTIMIZER, "map[needed_groups] = param_group", "map.add(1)"),
    ],
)
def test_a_repair_of_another_shape_is_unrecognised(fix, path, old, new, megatron_root):
    assert state(fix, megatron_root, path, old, new) == "unrecognised"


@pytest.mark.parametrize(
    ("fix", "path", "function"),
    [
        (SHIFTED, OPTIMIZER, "sharded_param_state_fully_reshardable"),
        ("padding-overruns-bucket", OPTIMIZER, "sharded_param_state_dp_reshardable"),
        ("uninitialised-padding", OPTIMIZER, "sharded_state_dict"),
        (
            "layerwise-rejects-own-state",
            "megatron/core/optimizer/layer_wise_optimizer.py",
            "LayerWiseDistributedOptimizer",
        ),
        (
            "failed-writer-hangs",
            "megatron/core/dist_checkpointing/strategies/filesystem_async.py",
            "write_preloaded_data_multiproc",
        ),
        (
            "failed-writer-hangs",
            "megatron/core/dist_checkpointing/strategies/async_utils.py",
            "PersistentAsyncCaller",
        ),
        (
            "default-format-unsupported",
            "megatron/core/dist_checkpointing/mapping.py",
            "validate_metadata_integrity",
        ),
    ],
)
def test_a_renamed_function_is_never_fixed_upstream(fix, path, function, megatron_root):
    found = state(fix, megatron_root, path, function, f"{function}2")
    edited = {c.place.function for edit in BY_NAME[fix].edits for c in edit.changes}
    is_edited = any(function in name.split(".") for name in edited)
    assert found == ("unrecognised" if is_edited else "pending")


def test_skipping_the_step_is_not_upstreams_repair(megatron_root):
    folder = find_tree(megatron_root)
    before, _, after = folder.read(OPTIMIZER).rpartition(
        "tensors[key] = LocalNonpersistentObject(tensors[key])"
    )
    folder.write(OPTIMIZER, before + after)
    steps = plan(BY_NAME["scalar-step-treated-as-shard"], folder).steps
    assert "tensors.pop('step', None)" in steps[0].change.code


@pytest.mark.parametrize(
    ("fix", "name"), [(SHIFTED, "fully_reshardable"), ("padding-only-shard", "dp_reshardable")]
)
def test_a_format_that_is_chosen_in_other_words_is_still_there(fix, name, megatron_root):
    old, new = f"sharding_type == {name!r}", f"sharding_type in ({name!r},)"
    assert state(fix, megatron_root, OPTIMIZER, old, new) == "pending"


@pytest.mark.parametrize(
    ("flattening", "expected"),
    [("", "pending"), ("ten = flat_if_needed(ten, mcore_sh_ten); ", "unrecognised")],
)
def test_a_fork_that_lifts_the_refusal_keeps_a_default_that_may_work(
    flattening, expected, megatron_root
):
    folder = find_tree(megatron_root)
    for file, old, new in (
        ("mapping.py", 'raise CheckpointingException("ShardedTensor.flattened_range', 'print("'),
        ("strategies/torch.py", "ret_tensors.append(ten)", f"{flattening}ret_tensors.append(ten)"),
    ):
        path = f"megatron/core/dist_checkpointing/{file}"
        assert old in folder.read(path)
        folder.write(path, folder.read(path).replace(old, new))
    assert plan(BY_NAME["default-format-unsupported"], folder).state.value == expected


def test_a_fork_that_numbers_its_parameters_later_gets_maps(megatron_root, release):
    old, new = "self.model_param_group_index_map, self.opt_group_ranges", "_, self.opt_group_ranges"
    expected = "pending" if has_fault("buckets-unmapped", release) else "fixed-upstream"
    assert state("buckets-unmapped", megatron_root, OPTIMIZER, old, new) == expected
