from ...engine.fix import After, Before, Edit, Fix
from .._places import distributed_optimizer

_LOAD = distributed_optimizer("load_state_dict")

FIX = Fix(
    name="step-left-in-param-groups",
    title="Remove the step from torch Adam's parameter groups after a load",
    symptom="With torch's Adam, the parameter groups of a resumed run silently keep a `step` that "
    "never advances.",
    cause="`state_dict` puts the step in the parameter groups only to store it in the checkpoint. "
    "`load_state_dict` leaves it there, and chained and offloaded optimizers then read it.",
    upstream="Present in 0.21.0.",
    shown_by="native",
    edits=(
        Edit(
            changes=(
                Before(
                    _LOAD,
                    anchor="if 'grad_scaler' not in state_dict: ...",
                    code="""
                        if not HAVE_APEX_OR_TE:  # Native PyTorch counts per parameter.
                            drop_step_from_groups(self.optimizer)
                    """,
                    uses=("exact.native_adam.drop_step_from_groups",),
                ),
            ),
            former=(
                After(
                    _LOAD,
                    anchor="step = torch.tensor(steps[0], dtype=torch.float)",
                    code='for param_group in state_dict_param_groups: del param_group["step"]',
                ),
            ),
        ),
    ),
)
