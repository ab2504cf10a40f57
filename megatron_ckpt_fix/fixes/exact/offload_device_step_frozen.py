from ...engine.fix import After, Before, Edit, Fix, Marker
from .._places import distributed_optimizer, hybrid_optimizer

_MIRRORED = Marker(
    hybrid_optimizer("_sync_sub_optimizers_state_to_hdo"), "outer_group['step'] = step"
)

FIX = Fix(
    name="offload-device-step-frozen",
    title="Keep the GPU optimizer's step advancing after an offload resume",
    symptom="Silent. With part of a fused Adam offloaded, a resumed run drifts from its second "
    "update on: the device's step no longer advances.",
    cause="The load leaves the step in the outer groups, which are copied over the device "
    "optimizer's before every update. With nothing on the host, no step is saved at all, "
    "and such a checkpoint is refused.",
    upstream="Repaired in 0.21.0.",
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
