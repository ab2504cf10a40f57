from ...engine.fix import After, Edit, Fix
from .._places import distributed_optimizer

FIX = Fix(
    name="offload-tied-copy-replaced",
    title="Rebuild tied embeddings from their master weights after a load",
    symptom="Silent. With part of the optimizer offloaded, a tied embedding and several pipeline "
    "stages, the first loss after a resume is slightly off.",
    cause="Host and device round differently, so the stages' copies drift apart if one is updated "
    "on each. Only the first stage's weights are saved. The fix rebuilds the other copies from "
    "their master weights; `fully_reshardable` keeps one copy of those too, and the guard warns.",
    upstream="Present in 0.21.0.",
    shown_by="offload-half-tied-pp2-dp2",
    edits=(
        Edit.of(
            After(
                distributed_optimizer("load_state_dict"),
                anchor="if sharding_type == 'dp_zero_gather_scatter': ...",
                code="restore_tied_copies(self)",
                inside="if 'param_state' in state_dict: ...",
                uses=("exact.tied_copies.restore_tied_copies",),
            )
        ),
    ),
)
