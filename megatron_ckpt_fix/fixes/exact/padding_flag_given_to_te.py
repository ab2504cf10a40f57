from ...engine.fix import Before, Edit, Fix, Marker
from .._places import SETTER

FIX = Fix(
    name="padding-flag-given-to-te",
    title="Pass only tensors to Transformer Engine when loading state",
    symptom="With the precision-aware optimizer and `dp_reshardable`, a load fails with "
    "`AttributeError: 'bool' object has no attribute 'dtype'`.",
    cause="The load leaves a boolean `padding` flag among a parameter's state tensors, and then "
    "passes every entry to Transformer Engine as a tensor.",
    upstream="Repaired in 0.17.1 by https://github.com/NVIDIA/Megatron-LM/pull/3537.",
    reports=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/1730",),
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
