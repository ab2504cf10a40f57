from ...engine.fix import After, Before, Edit, Fix, Marker
from .._places import distributed_optimizer, hybrid_optimizer

_MIRRORED = Marker(
    hybrid_optimizer("_sync_sub_optimizers_state_to_hdo"), "outer_group['step'] = step"
)

FIX = Fix(
    name="offload-device-step-frozen",
    title="Keep the GPU optimizer's step advancing after an offload resume",
    symptom="When part of a fused Adam is offloaded to the CPU, a resumed run silently drifts from "
    "its second update on, because the GPU optimizer's step count no longer advances.",
    cause="The load leaves the step in the parameter groups of `HybridDeviceOptimizer`, which are "
    "copied over the GPU optimizer's groups before every update. With an offload fraction of 0, no "
    "step is saved at all. The fix saves it, and refuses to load a checkpoint that lacks it.",
    upstream="Repaired in 0.21.0.",
    reports=("https://github.com/NVIDIA/Megatron-LM/pull/7449",),
    shown_by="offload-zero",
    edits=(
        Edit.of(
            Before(
                distributed_optimizer("load_state_dict"),
                anchor="if 'grad_scaler' not in state_dict: ...",
                code="""
                    if isinstance(self.optimizer, HybridDeviceOptimizer):
                        if 'param_state' in state_dict:  # Not just a load template being built.
                            require_step(self.optimizer)
                        leave_step_to_device(self.optimizer)
                """,
                uses=("exact.offload.leave_step_to_device", "exact.offload.require_step"),
            ),
            unless=_MIRRORED,
        ),
        Edit.of(
            After(
                distributed_optimizer("state_dict"),
                anchor="for optimizer in self.optimizer.sub_optimizers: ...",
                code="""
                    if step is None:
                        step = device_step(self.optimizer)
                """,
                uses=("exact.offload.device_step",),
            ),
            unless=_MIRRORED,
        ),
    ),
)
