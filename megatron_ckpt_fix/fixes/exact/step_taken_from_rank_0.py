from ...engine.fix import After, Before, Edit, Fix
from .._places import LOAD, MERGE_OWN, SAVE, SPLIT, TAKES_GROUP, distributed_optimizer


def _warning(group: str, given: str = "") -> After:
    return After(
        LOAD,
        anchor="merge(common_state_dict, loaded_state_dict)",
        code=f"warn_of_lost_steps(common_state_dict, step_paths, validate_access_integrity{group})",
        uses=("exact.common_steps.warn_of_lost_steps",),
        given=given,
    )


FIX = Fix(
    name="step-taken-from-rank-0",
    title="Keep Adam's step for parameter groups that are empty on rank 0",
    symptom="If the first pipeline stage has no experts, or trains nothing, the parameters that "
    "it lacks silently resume at Adam's step 0. The next save may then fail with `AssertionError: "
    "steps: [...]`. With torch's Adam and no distributed optimizer, the resume fails with "
    "`KeyError: 'step'`.",
    cause="`fully_reshardable`, `fully_sharded_model_space` and the non-distributed optimizer "
    "store only rank 0's parameter groups. torch's Adam, Apex and Transformer Engine 2.12.0 count "
    "no steps for a group that is empty there. In a checkpoint that stock wrote, the step is taken "
    "from the other groups, and the load warns if none has one.",
    upstream="Present in 0.21.0. The Adam of Transformer Engine 2.21.0 counts in empty groups "
    "too, through https://github.com/NVIDIA/TransformerEngine/pull/3318.",
    reports=("https://github.com/NVIDIA/TransformerEngine/pull/3318",),
    shown_by="native-late-experts",
    edits=(
        Edit.of(
            After(
                SAVE,
                anchor=SPLIT,
                code="all_reduce_steps(state_dict)",
                uses=("exact.common_steps.all_reduce_steps",),
            )
        ),
        Edit.of(
            Before(
                LOAD,
                anchor=MERGE_OWN,
                code="step_paths = complete_steps(common_state_dict, sharded_state_dict)",
                uses=("exact.common_steps.complete_steps",),
            )
        ),
        Edit.of(_warning(", process_group", TAKES_GROUP), _warning("")),
        Edit.of(
            Before(
                distributed_optimizer("load_state_dict"),
                anchor="inner_state_dict = self.optimizer.state_dict()",
                code='level_steps(state_dict["optimizer"]["param_groups"])',
                uses=("exact.common_steps.level_steps",),
            )
        ),
    ),
)
