from ..engine.fix import After, Edit, Fix, Marker, Place
from ._places import BUCKET_SAVER, OLD_BUCKET_SAVER, without_format

_FILLER = "pad_tensors = {{...: torch.{}(..., dtype=..., device=...) for k, v in ... if ...}}"


def _zeroing(place: Place, inside: str = "") -> After:
    code = "for pad_tensor in pad_tensors.values():\n    pad_tensor.zero_()"
    return After(place, _FILLER.format("empty"), code, inside=inside)


FIX = Fix(
    name="uninitialised-padding",
    symptom="Harmless to a resume, but `dp_reshardable` checkpoints of equal states differ, and "
    "may hold NaNs or stray memory.",
    cause="The gaps between parameters are saved from `torch.empty`.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(
            _zeroing(BUCKET_SAVER),
            _zeroing(OLD_BUCKET_SAVER, "if next_param_start != cur_param_end: ..."),
            unless=Marker(BUCKET_SAVER, _FILLER.format("zeros")),
        ),
        Edit.of(
            _zeroing(OLD_BUCKET_SAVER, "if bucket_state[-1]['gbuf_local_end'] != ...: ..."),
            unless=without_format("dp_reshardable")._replace(absent=False),
        ),
    ),
)
