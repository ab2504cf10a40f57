from ..engine.fix import Before, Edit, Fix
from ._places import scheduler

FIX = Fix(
    name="scheduler-adds-steps",
    symptom="Silent. After a second load, or a rollback within one process, the learning-rate "
    "schedule jumps ahead.",
    cause="The saved number of steps is added to the scheduler's, instead of replacing it.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(
            Before(
                scheduler("load_state_dict"),
                anchor="self.step(increment=num_steps)",
                code="self.num_steps = 0  # This scheduler may have advanced already.",
            )
        ),
    ),
)
