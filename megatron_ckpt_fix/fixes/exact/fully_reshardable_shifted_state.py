from ...engine.fix import After, Before, Edit, Fix, Marker, Passage
from .._places import LOAD, distributed_optimizer, without_format

_SAVER = distributed_optimizer("sharded_param_state_fully_reshardable")
_NO_SUCH_FORMAT = without_format("fully_reshardable")
# The padding must come off exactly once, so a tree that deals with it anywhere is left alone.
_FAULT = (
    Passage(
        _SAVER,
        statements=(
            "world_tensors = dp_zero_state_dict[gbuf_idx][dtype]",
            "for model_param, (param_world_start, param_world_end, _) in "
            "buffer.param_index_map.items(): ...",
            "state_ten = world_tensors[state_key][param_world_start:param_world_end]",
        ),
        only_here=("world_tensors", "param_world_start", "param_world_end"),
    ),
    Passage(
        distributed_optimizer("get_parameter_state_dp_zero"),
        statements=(
            "offset_in_world_tensors = 0",
            "offset_in_world_tensors += gbuf_world_numel_unpadded",
            "gbuf_world_numel_unpadded = self.buffers[gbuf_idx].buckets[bucket_idx].numel_unpadded",
        ),
        only_here=("offset_in_world_tensors", "gbuf_world_numel_unpadded"),
    ),
)
_MERGE = "merge(common_state_dict, loaded_state_dict)"
_USES = ("exact.shifted_state.refuse_shifted_state",)
_CHECK = """
    refuse_shifted_state(
        sharded_state_dict, loaded_state_dict, checkpoint_dir, validate_access_integrity{}
    )
"""

FIX = Fix(
    name="fully-reshardable-shifted-state",
    title="Save fully_reshardable state from the right buffer offsets",
    symptom="With `fully_reshardable` and several buckets, a save silently writes wrong optimizer "
    "state, and the loss jumps after a resume. The only sign at the save is the warning `param "
    "range exceeds unpadded buffer`.",
    cause="The save concatenates the buckets without their padding, but then slices out each "
    "parameter at offsets that include the padding. The damage is on disk, so the fix also refuses "
    "to load a checkpoint that was saved this way.",
    upstream="The save is repaired in 0.20.1 by https://github.com/NVIDIA/Megatron-LM/pull/5077. "
    "No release notices a checkpoint that is already damaged.",
    shown_by="buckets-fully",
    edits=(
        Edit(
            changes=(
                After(
                    _SAVER,
                    anchor="replica_id = sharded_metadata.replica_id",
                    code="""
                        # The world tensors leave out the padding at the end of each bucket.
                        padding = padding_before(buffer, model_param)
                        param_world_start -= padding
                        param_world_end -= padding
                    """,
                    uses=("exact.buckets.padding_before",),
                    passages=_FAULT,
                ),
            ),
            unless=(Marker(_SAVER, "padding_adjustment = ..."), _NO_SUCH_FORMAT),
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
            unless=_NO_SUCH_FORMAT,
        ),
    ),
)
