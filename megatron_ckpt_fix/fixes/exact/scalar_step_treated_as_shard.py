from ...engine.fix import After, Before, Edit, Fix, Marker
from .._places import BUCKET_SAVER, NO_BUCKET_FORMAT, SETTER

# Merely to skip it is no repair: it then lands in the common state, which is rank 0's.
_KEPT_LOCAL = """
    if key == 'step':
        tensors[key] = LocalNonpersistentObject(tensors[key])
        continue
"""

FIX = Fix(
    name="scalar-step-treated-as-shard",
    title="Stop treating Adam's scalar step as a parameter shard",
    symptom="With torch's Adam or CPU offload, a load fails with `KeyError: 'step'`, or a "
    "`dp_reshardable` save fails with `AssertionError: (torch.Size([]), ...)`.",
    cause="Every tensor in a parameter's optimizer state is treated as a shard of that parameter. "
    "But `step` is a scalar, and it is saved with the parameter groups.",
    upstream="The save is repaired in 0.16.1 by https://github.com/NVIDIA/Megatron-LM/pull/2874. "
    "The load is repaired in 0.21.0.",
    shown_by="native-fully-tp2",
    edits=(
        Edit(
            changes=(
                After(
                    BUCKET_SAVER,
                    anchor="tensors = bucket_state[bucket_params_idx]",
                    code="tensors.pop('step', None)  # A scalar, saved with the param groups.",
                ),
            ),
            unless=(Marker(BUCKET_SAVER, _KEPT_LOCAL), NO_BUCKET_FORMAT),
        ),
        Edit.of(
            Before(
                SETTER,
                anchor="for key in dst_tensors: ...",
                code='dst_tensors.pop("step", None)  # A scalar, restored from the param groups.',
            ),
            unless=Marker(SETTER, "if key == 'step': continue", "for key in dst_tensors: ..."),
        ),
    ),
)
