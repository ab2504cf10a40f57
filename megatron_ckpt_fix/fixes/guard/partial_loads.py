from ...engine.fix import After, Edit, Fix, Place
from .._places import TORCH_STRATEGY

FIX = Fix(
    name="guard-partial-loads",
    title="Name the keys that a partial load has passed over",
    symptom="On a fork that allows partial loads, such as slime's, a tensor that the checkpoint "
    "lacks keeps its initial value without a word.",
    cause="torch's planner then leaves the key out, and Megatron returns the tensor as if it had "
    "been loaded. The fix shows the guard which keys those are.",
    upstream="Release 0.21.0 allows no partial load itself, and has no such check.",
    shown_by="test_what_is_lost_is_named",
    needs=("guard",),
    edits=(
        Edit.of(
            After(
                Place(TORCH_STRATEGY, "MCoreLoadPlanner.create_local_plan"),
                anchor="self._validate_global_shapes(..., ...)",
                code="note_passed_over(self)",
                uses=("guard.requests.note_passed_over",),
            )
        ),
    ),
)
