from ...engine.fix import Before, Edit, Fix, Marker
from .._places import SETTER

FIX = Fix(
    name="padding-flag-given-to-te",
    title="Pass only tensors to Transformer Engine when loading state",
    symptom="With the precision-aware optimizer and `dp_reshardable`: `AttributeError: 'bool' "
    "object has no attribute 'dtype'` at load.",
    cause="The loader leaves its `padding` flag among a parameter's tensors, and every one of "
    "them is handed to Transformer Engine.",
    upstream="Repaired in 0.17.1.",
    shown_by="precise",
    edits=(
        Edit(
            (
                Before(
                    SETTER,
                    anchor="for k, v in tensors.items(): ...",
                    code="tensors = {k: v for k, v in tensors.items() if torch.is_tensor(v)}",
                ),
            ),
            unless=(
                Marker(SETTER, "if not isinstance(v, torch.Tensor): continue"),
                Marker(SETTER, "if ... or not isinstance(v, torch.Tensor): continue"),
            ),
        ),
    ),
)
