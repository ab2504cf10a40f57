from ..engine.fix import After, Edit, Fix
from ._places import distributed_optimizer

FIX = Fix(
    name="step-left-in-param-groups",
    symptom="Silent. With torch's Adam, the parameter groups of a resumed run hold a `step` "
    "that never advances.",
    cause="`state_dict` puts the step in the groups only to carry it through the checkpoint, and "
    "`load_state_dict` leaves it there, where chained and offloaded optimizers read it.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(
            After(
                distributed_optimizer("load_state_dict"),
                anchor="step = torch.tensor(steps[0], dtype=torch.float)",
                code="""
                    for param_group in state_dict_param_groups:
                        del param_group["step"]  # Native PyTorch counts per parameter.
                """,
            )
        ),
    ),
)
