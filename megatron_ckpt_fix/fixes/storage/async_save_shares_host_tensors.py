from ...engine.fix import Before, Edit, Fix
from .._places import SAVE

COPYING = """\
with discarding_on_error(checkpoint_dir):
    copy_host_tensors(async_request, sharded_state_dict)"""

FIX = Fix(
    name="async-save-shares-host-tensors",
    title="Copy CPU tensors before an asynchronous save returns",
    symptom="Silent. With CPU offload, an asynchronous save holds optimizer state of several "
    "later steps.",
    cause="The writer copies a host tensor only if it is a view. Its worker shares the others "
    "with the rank, where Adam goes on changing them.",
    upstream="Present in Megatron's own writer, which 0.20.1 drops, and in nvidia-resiliency-ext "
    "0.6.0. From 0.7.0 that copies them itself, and the fix copies nothing.",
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
