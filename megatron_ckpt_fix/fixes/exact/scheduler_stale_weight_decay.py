from ...engine.fix import After, Edit, Fix
from .._places import scheduler

FIX = Fix(
    name="scheduler-stale-weight-decay",
    title="Apply the checkpoint's weight decay to the first resumed update",
    symptom="With `use_checkpoint_opt_param_scheduler`, the first update after a resume silently "
    "uses the configured weight decay, not the checkpoint's.",
    cause="The scheduler writes the weight decay into the parameter groups before it has restored "
    "its weight-decay settings from the checkpoint.",
    upstream="Present in 0.21.0. A repair is proposed in "
    "https://github.com/NVIDIA/Megatron-LM/pull/7468.",
    shown_by="other-decay",
    edits=(
        Edit.of(
            After(
                scheduler("load_state_dict"),
                anchor="if 'start_wd' in state_dict: ...",
                code="self.step(increment=0)  # Write the restored weight decay into the groups.",
            )
        ),
    ),
)
