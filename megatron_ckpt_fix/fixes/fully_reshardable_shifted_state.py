from ..engine.fix import After, Before, Edit, Fix, Marker
from ._places import LOAD, distributed_optimizer

_SAVER = distributed_optimizer("sharded_param_state_fully_reshardable")
_MERGE = "merge(common_state_dict, loaded_state_dict)"
_USES = ("shifted_state.refuse_shifted_state",)
_CHECK = """
    refuse_shifted_state(
        sharded_state_dict, loaded_state_dict, checkpoint_dir, validate_access_integrity{}
    )
"""

FIX = Fix(
    name="fully-reshardable-shifted-state",
    symptom="Silent, apart from `param range exceeds unpadded buffer` at save. With "
    "`fully_reshardable` and several buckets, the loss jumps after a resume.",
    cause="The buckets are joined without their padding, but cut at offsets that include it. "
    "The damage is on disk, so the load of such a checkpoint is refused.",
    upstream="The save is repaired in 0.20.1. No release notices a damaged checkpoint.",
    edits=(
        Edit.of(
            After(
                _SAVER,
                anchor="replica_id = sharded_metadata.replica_id",
                code="""
                    # The world tensors leave out the padding at the end of each bucket.
                    padding = padding_before(buffer, model_param)
                    param_world_start -= padding
                    param_world_end -= padding
                """,
                uses=("buckets.padding_before",),
            ),
            unless=Marker(_SAVER, "padding_adjustment = ..."),
        ),
        Edit.of(
            Before(
                LOAD,
                _MERGE,
                _CHECK.format(", process_group"),
                _USES,
                given="local_metadata, global_metadata = ...(..., process_group=process_group)",
            ),
            Before(
                LOAD,
                _MERGE,
                _CHECK.format(""),
                _USES,
                given="local_metadata, global_metadata = ...(sharded_state_dict)",
            ),
        ),
    ),
)
