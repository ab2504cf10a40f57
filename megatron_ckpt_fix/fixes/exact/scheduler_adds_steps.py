from ...engine.fix import Before, Edit, Fix, Passage
from .._places import scheduler

_LOAD = scheduler("load_state_dict")
# A tree that steps by the difference would be set back by a reset.
_WHOLE_COUNT = Passage(
    _LOAD,
    ("num_steps = state_dict['num_iters']", "num_steps = state_dict['num_steps']"),
    only_here=("num_steps",),
)

FIX = Fix(
    name="scheduler-adds-steps",
    title="Replace the scheduler's step count on load instead of adding",
    symptom="After a second load, or a rollback within one process, the learning-rate schedule "
    "silently jumps ahead.",
    cause="The scheduler adds the saved step count to its current count, instead of replacing it.",
    upstream="Present in 0.21.0.",
    shown_by="rollback",
    edits=(
        Edit.of(
            Before(
                _LOAD,
                anchor="self.step(increment=num_steps)",
                code="self.num_steps = 0  # This scheduler may have advanced already.",
                passages=(_WHOLE_COUNT,),
            )
        ),
    ),
)
