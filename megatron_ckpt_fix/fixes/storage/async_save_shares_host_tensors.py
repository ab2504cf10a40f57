from ...engine.fix import Before, Edit, Fix
from .._places import SAVE

COPYING = """\
with discarding_on_error(checkpoint_dir):
    copy_host_tensors(async_request, sharded_state_dict)"""

FIX = Fix(
    name="async-save-shares-host-tensors",
    title="Copy CPU tensors before an asynchronous save returns",
    symptom="With CPU offload, an asynchronous save silently writes optimizer state that comes "
    "from several later steps.",
    cause="The writer copies a CPU tensor only if it is a view. The other CPU tensors are shared "
    "between the background worker and the training process, where Adam goes on changing them.",
    upstream="Present in Megatron's own writer, which 0.20.1 removes, and in nvidia-resiliency-ext "
    "0.6.0. From 0.7.0, nvidia-resiliency-ext copies the tensors itself, and the fix copies "
    "nothing. Repaired there by https://github.com/NVIDIA/nvidia-resiliency-ext/pull/376.",
    shown_by="test_an_asynchronous_save_holds_the_values_at_the_call",
    edits=(
        Edit.of(
            Before(
                SAVE,
                anchor="return async_request",
                code=COPYING,
                uses=(
                    "storage.host_copies.copy_host_tensors",
                    "storage.leftovers.discarding_on_error",
                ),
            )
        ),
    ),
)
