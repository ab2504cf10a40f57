from ...engine.fix import Before, Edit, Fix, Marker
from .._places import SETTER

FIX = Fix(
    name="offload-step-reset",
    title="Keep the restored step of the offloaded Adam",
    symptom="With CPU offload and `dp_reshardable`, the Adam optimizer on the CPU silently resumes "
    "at step 1.",
    cause="The state dict that the checkpoint is loaded into holds the new optimizer's own step. "
    "That step comes back with the loaded tensors, and overwrites the one that was just restored "
    "from the parameter groups.",
    upstream="Repaired in 0.21.0.",
    reports=("https://github.com/NovaSky-AI/SkyRL/pull/1403",),
    shown_by="offload",
    edits=(
        Edit.of(
            Before(
                SETTER,
                anchor="for k, v in tensors.items(): ...",
                code="""
                    # The step is restored from the param groups; this one is the load template's.
                    tensors = {k: v for k, v in tensors.items() if k != "step"}
                """,
            ),
            unless=Marker(SETTER, "if k == 'step' or ...: continue"),
        ),
    ),
)
