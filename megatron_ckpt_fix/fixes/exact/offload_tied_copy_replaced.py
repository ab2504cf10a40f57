from ...engine.fix import After, Edit, Fix
from .._places import distributed_optimizer

FIX = Fix(
    name="offload-tied-copy-replaced",
    title="Rebuild tied embeddings from their master weights after a load",
    symptom="With partial CPU offload, a tied embedding and several pipeline stages, a resume "
    "silently changes the embedding, and the first loss is slightly off.",
    cause="The CPU and the GPU round differently, so two stages' copies of the embedding drift "
    "apart if one is updated on the CPU and the other on the GPU. Only the first stage's weights "
    "are saved. The fix rebuilds the other copies from their own master weights. That is not "
    "possible with `fully_reshardable`, which also saves only one copy of the master weights; "
    "there the `guard` fix gives a warning.",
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
