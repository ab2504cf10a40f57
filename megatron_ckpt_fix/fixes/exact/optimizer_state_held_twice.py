from ...engine.fix import Edit, Fix, Replace
from .._places import distributed_optimizer

_STATE = "{'state': state_dict_state, 'param_groups': state_dict_param_groups}"

FIX = Fix(
    name="optimizer-state-held-twice",
    title="Load optimizer state without making a second copy of it",
    symptom="With Transformer Engine's Adam or CPU offload, a job that fits in memory during "
    "training runs out of memory when it loads a checkpoint.",
    cause="To restore the settings of the parameter groups, Megatron passes the optimizer's own "
    "state back to its `load_state_dict`. Transformer Engine then copies the moments, and CPU "
    "offload copies the master weights, while the load still holds the originals.",
    upstream="Present in 0.21.0. Megatron-Bridge 0.6.2 avoids it for plain fp32 moments, through "
    "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4936. A repair for the precision-aware "
    "optimizer is proposed in https://github.com/NVIDIA/Megatron-LM/pull/7288.",
    shown_by="test_a_load_keeps_the_state_where_it_is",
    edits=(
        Edit.of(
            *(
                Replace(
                    distributed_optimizer("load_state_dict"),
                    anchor=f"self.optimizer.load_state_dict({argument})",
                    code="load_without_copying("
                    "self.optimizer, state_dict_state, state_dict_param_groups)",
                    uses=("exact.state_in_place.load_without_copying",),
                    given=given,
                )
                for argument, given in (
                    (_STATE, ""),
                    ("optimizer_state_dict", f"optimizer_state_dict = {_STATE}"),
                )
            )
        ),
    ),
)
