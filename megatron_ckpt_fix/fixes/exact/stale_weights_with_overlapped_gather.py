from ...engine.fix import Before, Edit, Fix
from .._places import GATHER_STARTS, distributed_optimizer

_USES = ("exact.param_gather.finish_param_gather",)
_FINISH = "finish_param_gather(self)"
_GATHER = distributed_optimizer("get_parameter_state_dp_zero")

FIX = Fix(
    name="stale-weights-with-overlapped-gather",
    title="Finish the overlapped parameter all-gather before a save",
    symptom="With `overlap_param_gather` in a custom training loop, a save silently writes weights "
    "of which some are one update behind.",
    cause="Each rank updates only its own shard of the weights, and the all-gather is delayed "
    "until the next forward pass. The fix runs the all-gather when the optimizer is saved. If you "
    "save only the weights, call `start_param_sync(force_sync=True)` first.",
    upstream="Present in 0.21.0. The training loops of Megatron-LM and Megatron-Bridge avoid it by "
    "gathering before they save.",
    shown_by="overlap-dp2",
    edits=(
        Edit.of(
            Before(
                distributed_optimizer("sharded_state_dict"),
                anchor="state_dict = self.state_dict()",
                code=f"if not is_loading:\n    {_FINISH}",
                uses=_USES,
            )
        ),
        Edit.of(
            Before(_GATHER, GATHER_STARTS[0], f"if not empty_data:\n    {_FINISH}", _USES),
            # Up to 0.14.0 it has no `empty_data`, and no load calls it.
            *(Before(_GATHER, anchor, _FINISH, _USES) for anchor in GATHER_STARTS),
        ),
    ),
)
