from ..engine.fix import After, Edit, Fix
from ._places import BUCKET_SAVER

FIX = Fix(
    name="uninitialised-padding",
    symptom="Harmless to a resume, but `dp_reshardable` checkpoints of equal states differ, and "
    "may hold NaNs or stray memory.",
    cause="The gaps between parameters are saved from `torch.empty`.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(
            After(
                BUCKET_SAVER,
                anchor="pad_tensors = ...",
                code="""
                    for pad_tensor in pad_tensors.values():
                        pad_tensor.zero_()
                """,
            )
        ),
    ),
)
