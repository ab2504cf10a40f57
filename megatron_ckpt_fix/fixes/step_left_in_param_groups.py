from ..engine.fix import After, Edit, Fix
from ._places import STEP_MIRRORED, distributed_optimizer

_LOAD = distributed_optimizer("load_state_dict")
_STEP_READ = "step = torch.tensor(steps[0], dtype=torch.float)"
_DROP = """
    for param_group in state_dict_param_groups:
        del param_group["step"]  # Native PyTorch counts per parameter.
"""
_DROP_UNLESS_OFFLOADED = """
    if not isinstance(self.optimizer, HybridDeviceOptimizer):  # That one keeps a current copy.
        for param_group in state_dict_param_groups:
            del param_group["step"]  # Native PyTorch counts per parameter.
"""

FIX = Fix(
    name="step-left-in-param-groups",
    symptom="Silent. With torch's Adam, the parameter groups of a resumed run hold a `step` "
    "that never advances.",
    cause="`state_dict` puts the step in the groups only to carry it through the checkpoint, and "
    "`load_state_dict` leaves it there, where chained and offloaded optimizers read it.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(After(_LOAD, _STEP_READ, _DROP), unless=STEP_MIRRORED),
        Edit.of(
            After(_LOAD, _STEP_READ, _DROP_UNLESS_OFFLOADED),
            unless=STEP_MIRRORED._replace(absent=True),
        ),
    ),
)
