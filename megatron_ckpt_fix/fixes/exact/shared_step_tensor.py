from ...engine.fix import Edit, Fix, Replace
from .._places import distributed_optimizer

FIX = Fix(
    name="shared-step-tensor",
    title="Give each parameter its own step tensor after a load",
    symptom="With torch's Adam, a resumed run silently drifts: its first loss matches the "
    "uninterrupted run, and the later ones do not. Each update increases the optimizer's step by "
    "the number of parameters.",
    cause="`load_state_dict` gives all parameters the same step tensor, which torch then "
    "increments in place once for each of them.",
    upstream="Present in 0.21.0.",
    shown_by="native",
    edits=(
        Edit.of(
            Replace(
                distributed_optimizer("load_state_dict"),
                anchor='s["step"] = step',
                code='s["step"] = step.clone()',
            )
        ),
    ),
)
