from ...engine.fix import After, Edit, Fix
from .._places import scheduler

FIX = Fix(
    name="scheduler-stale-weight-decay",
    title="Apply the checkpoint's weight decay to the first resumed update",
    symptom="Silent. With `use_checkpoint_opt_param_scheduler`, the first update after a resume "
    "uses the configured weight decay, not the checkpoint's.",
    cause="The scheduler writes the decay into the groups before it has restored its settings.",
    upstream="Present in 0.21.0.",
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
