from ...engine.fix import Before, Edit, Fix, Place
from .._places import TORCH_STRATEGY

FIX = Fix(
    name="cached-plan-omits-new-key",
    title="Discard the cached save plan when the state dict changes",
    symptom="With `ckpt_assume_constant_structure`, a key that was not in the first save is "
    "silently left out of every later checkpoint.",
    cause="The save plan is made once and cached. The check that decides whether to reuse it "
    "compares the cached plan with itself, so it never sees the new key.",
    upstream="From 0.20.1, only asynchronous saves cache a plan. They do so in "
    "nvidia-resiliency-ext, which in 0.7.1 raises an error instead of dropping the key.",
    reports=("https://github.com/NVIDIA/Megatron-LM/issues/4378",),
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
