"""Parts of Megatron that several fixes edit."""

from collections.abc import Callable

from ..engine.fix import Change, Edit, Marker, Place

COMMON_STRATEGY = "megatron.core.dist_checkpointing.strategies.common"
OPTIMIZER = "megatron.core.optimizer.optimizer"
SERIALIZATION = "megatron.core.dist_checkpointing.serialization"
TORCH_STRATEGY = "megatron.core.dist_checkpointing.strategies.torch"
LM = "megatron.training.checkpointing"
BRIDGE = "megatron.bridge.training.checkpointing"

LOAD = Place(SERIALIZATION, "load")
# Shows that `load` has a `process_group`.
TAKES_GROUP = "local_metadata, global_metadata = determine_global_metadata(..., process_group=...)"
# Where `load` has the saved common state and this rank's template, and has read no tensor yet.
MERGE_OWN = "merge(common_state_dict, nonpersistent_state_dict)"
SAVE = Place(SERIALIZATION, "save")
# Where `save` takes out the common state, of which it writes only rank 0's.
SPLIT = "sharded_state_dict, state_dict = save_preprocess(..., ..., ...)"
# How it then writes that: into common.pt, or from 0.19.2 among the shards.
COMMON_WRITES = [f"{by}save_common(state_dict, checkpoint_dir)" for by in ("common_strategy.", "")]
COMMON_AS_SHARD = "sharded_state_dict['common_state'] = ..."
FINALISER = Place(TORCH_STRATEGY, "TorchDistSaveShardedStrategy._get_save_and_finalize_callbacks")
FINALISE = "save_state_dict_async_finalize(*save_state_dict_ret)"
CONFIG_READER = Place("megatron.core.dist_checkpointing.core", "maybe_load_config")
COMMON_READERS = [
    Place(COMMON_STRATEGY, f) for f in ("load_common", "TorchCommonLoadStrategy.load_common")
]
REMOVER = Place(TORCH_STRATEGY, "TorchDistLoadShardedStrategy.remove_sharded_tensors")


def distributed_optimizer(method: str) -> Place:
    return Place("megatron.core.optimizer.distrib_optimizer", f"DistributedOptimizer.{method}")


def hybrid_optimizer(method: str) -> Place:
    module = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"
    return Place(module, f"HybridDeviceOptimizer.{method}")


def float16_optimizer(method: str) -> Place:
    return Place(OPTIMIZER, f"Float16OptimizerWithFloat16Params.{method}")


def fp32_optimizer(method: str) -> Place:
    return Place(OPTIMIZER, f"FP32Optimizer.{method}")


def scheduler(method: str) -> Place:
    return Place("megatron.core.optimizer_param_scheduler", f"OptimizerParamScheduler.{method}")


# How the distributed optimizer of 0.13.1 loads its parameter groups.
GROUPS_PAIRED_IN_ORDER = (
    "state_dict_param_groups = "
    "[... for idx, group in enumerate(state_dict['optimizer']['param_groups'])]"
)
# Where the gather of the whole state begins. 0.13.1 holds the first twice, once for its FSDP.
GATHER_STARTS = (
    "state = {'buckets_coalesced': True}",
    "assert self.data_parallel_group_gloo is not None",
)
SETTER = distributed_optimizer("_set_main_param_and_optimizer_states")
BUCKET_SAVER = distributed_optimizer("sharded_param_state_dp_reshardable")


def without_format(name: str) -> Marker:
    """The distributed optimizer does not offer it."""
    return Marker.never_mentions(BUCKET_SAVER.module, name)


NO_BUCKET_FORMAT = without_format("dp_reshardable")


def in_bridges_setup(change: Callable[[Place, str, str], Change]) -> tuple[Edit, Edit]:
    """Where it decides whether to load. `change` takes the flag that says so, and its value."""
    setup = Place("megatron.bridge.training.setup", "setup")
    decider = Place(setup.module, "_should_load_checkpoint")  # From 0.6.2 on.
    found, flag = "has_global_non_persistent_checkpoint", "should_load_checkpoint"
    return (
        Edit.of(
            change(decider, found, "..."),
            change(setup, flag, "... or ... or has_local_checkpoint"),
        ),
        Edit.of(
            change(setup, flag, "... and checkpoint_exists(...)"),  # PEFT
            unless=Marker(decider, f"{found} = ..."),
        ),
    )
