from ...engine.fix import Edit, Fix, Replace
from .._places import distributed_optimizer

FIX = Fix(
    name="shared-step-tensor",
    title="Give each parameter its own step tensor after a load",
    symptom="Silent. With torch's Adam, the first resumed loss matches and the later ones do "
    "not; the optimizer's step grows by the number of parameters in each update.",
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
