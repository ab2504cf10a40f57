from ...engine.fix import After, Edit, Fix, Marker
from .._places import BUCKET_SAVER, NO_BUCKET_FORMAT

_FILLER = "pad_tensors = {{...: torch.{}(..., dtype=..., device=...) for k, v in ... if ...}}"

FIX = Fix(
    name="uninitialised-padding",
    title="Save the padding between parameters as zeros",
    symptom="Two `dp_reshardable` checkpoints of the same state differ, and may contain NaNs or "
    "leftover memory contents. This does not harm a resume.",
    cause="The padding between parameters is created with `torch.empty` and saved uninitialised.",
    upstream="Present in 0.21.0.",
    shown_by="test_padding_is_saved_as_zeros",
    edits=(
        Edit(
            changes=(
                After(
                    BUCKET_SAVER,
                    anchor=_FILLER.format("empty"),
                    code="""
                        for pad_tensor in pad_tensors.values():
                            pad_tensor.zero_()
                    """,
                ),
            ),
            unless=(Marker(BUCKET_SAVER, _FILLER.format("zeros")), NO_BUCKET_FORMAT),
        ),
    ),
)
