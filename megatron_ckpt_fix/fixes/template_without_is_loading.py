from ..engine.fix import Before, Edit, Fix
from ._places import distributed_optimizer, float16_optimizer, fp32_optimizer

FIX = Fix(
    name="template-without-is-loading",
    symptom="Without `is_loading=True`, a resume silently restarts the moments from zero, or "
    "dies with `KeyError: 'exp_avg'`. A save before the first update lacks them likewise.",
    cause="Only that flag allocates the optimizer's state, so without it a fresh optimizer "
    "neither asks for its moments nor saves them.",
    upstream="Present in 0.21.0.",
    edits=(
        *(
            Edit.of(
                Before(
                    optimizer("sharded_state_dict"),
                    anchor="state_dict = self.state_dict()",
                    code="allocate_state(self)",
                    uses=("fresh_state.allocate_state",),
                )
            )
            for optimizer in (distributed_optimizer, float16_optimizer, fp32_optimizer)
        ),
        # State now exists earlier, and its masters must follow a later load of the weights alone.
        Edit.of(
            Before(
                distributed_optimizer("_copy_model_params_to_main_params"),
                anchor="return",
                inside="if self.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8: ...",
                code="reload_fused_masters(self.optimizer)",
                uses=("fresh_state.reload_fused_masters",),
            )
        ),
    ),
)
