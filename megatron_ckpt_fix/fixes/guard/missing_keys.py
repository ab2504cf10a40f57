from ...engine.fix import After, Before, Edit, Fix, Place
from .._places import TORCH_STRATEGY

FIX = Fix(
    name="guard-missing-keys",
    title="Name the keys that a load asked for and did not get",
    symptom="A tensor that the checkpoint lacks keeps its initial value. That happens with `strict="
    '"log_unexpected"` and its relatives, and on forks that allow partial loads, such as slime\'s.',
    cause="Megatron, or torch's planner, leaves the key out and goes on. The fix shows the guard "
    "which keys those are.",
    upstream="Release 0.21.0 logs such keys under some values of `strict`.",
    shown_by="test_what_is_lost_is_named",
    needs=("guard",),
    edits=(
        Edit.of(
            Before(
                Place("megatron.core.dist_checkpointing.validation", "adjust_non_strict_load"),
                anchor="return sharded_state_dict",
                code="note_missing_keys(sharded_keys_to_remove)",
                uses=("guard.requests.note_missing_keys",),
            )
        ),
        Edit.of(
            After(
                Place(TORCH_STRATEGY, "MCoreLoadPlanner.create_local_plan"),
                anchor="self._validate_global_shapes(..., ...)",
                code="note_partial_load(self)",
                uses=("guard.requests.note_partial_load",),
            )
        ),
    ),
)
