from ...engine.fix import After, Before, Edit, Fix
from .._places import LOAD, MERGE_OWN

FIX = Fix(
    name="empty-group-breaks-merge",
    title="Load the non-distributed optimizer where a rank has an empty parameter group",
    symptom="Without the distributed optimizer, a resume fails with `Cannot merge two lists with "
    "different lengths` or `KeyError: 'state'` if a pipeline stage has no experts, or trains "
    "nothing.",
    cause="The master weights are a list for each parameter group. Rank 0's empty lists land in "
    "the common state, where they clash with the full ones of other ranks, and the empty lists "
    "and dicts of other ranks are dropped.",
    upstream="Present in 0.21.0, where only the layer-wise optimizer provides for empty groups.",
    shown_by="frozen-first-stage-undistributed",
    edits=(
        Edit.of(
            Before(
                LOAD,
                anchor=MERGE_OWN,
                code="empty_groups = EmptyGroups(common_state_dict, sharded_state_dict)",
                uses=("exact.empty_groups.EmptyGroups",),
            )
        ),
        Edit.of(
            After(
                LOAD,
                anchor="loaded_state_dict = apply_factory_merges(common_state_dict, ...)",
                code="empty_groups.put_back(common_state_dict)",
            )
        ),
    ),
)
