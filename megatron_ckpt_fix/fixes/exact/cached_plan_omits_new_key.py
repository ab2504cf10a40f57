from ...engine.fix import Before, Edit, Fix, Place
from .._places import TORCH_STRATEGY

FIX = Fix(
    name="cached-plan-omits-new-key",
    title="Discard the cached save plan when the state dict changes",
    symptom="Silent at save. With `ckpt_assume_constant_structure`, a key that the first save "
    "lacked is missing from every later checkpoint.",
    cause="The save plan is made once, and its check for reuse compares that plan with itself.",
    upstream="From 0.20.1 only asynchronous saves keep a plan, in nvidia-resiliency-ext, whose "
    "0.7.1 raises instead.",
    shown_by="cached-plan",
    edits=(
        Edit.of(
            Before(
                Place(
                    TORCH_STRATEGY,
                    "TorchDistSaveShardedStrategy.async_save",
                ),
                anchor="pyt_state_dict = mcore_to_pyt_state_dict(sharded_state_dict, False)",
                code="forget_outdated_plan(self, sharded_state_dict)",
                uses=("exact.plan_cache.forget_outdated_plan",),
            )
        ),
    ),
)
