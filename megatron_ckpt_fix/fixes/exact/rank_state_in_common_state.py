from ...engine.fix import After, Before, Edit, Fix
from .._places import LOAD, TAKES_GROUP

_MERGE = "merge(common_state_dict, loaded_state_dict)"
_SETTLE = "settle_leaked_steps(common_state_dict, leaked_steps, validate_access_integrity{})"
_USES = ("exact.leaked_state.settle_leaked_steps",)

FIX = Fix(
    name="rank-state-in-common-state",
    title="Load checkpoints whose common state holds rank 0's steps",
    symptom="A `dp_reshardable` checkpoint that a fork has saved with CPU offload or torch's Adam "
    "fails to load, with `Cannot merge two lists with different lengths` or `Duplicate non-dict "
    "and non-list values`.",
    cause="The fork leaves each parameter's `step` a plain tensor, so rank 0's lists of parameters "
    "are saved as the state that all ranks share. No other rank has lists of those lengths. The "
    "fix drops them, and takes the step from the parameter groups. It warns if the two differ.",
    upstream="No release saves such a checkpoint, and none loads it.",
    shown_by="test_a_forks_leaked_steps",
    reports=(
        "https://github.com/radixark/Megatron-LM/pull/66",
        "https://github.com/radixark/Megatron-LM/pull/69",
        "https://github.com/radixark/miles/pull/1592",
        "https://github.com/vllm-project/vime/pull/139",
    ),
    needs=("scalar-step-treated-as-shard",),
    unmasks=("offload-step-reset", "shared-step-tensor"),
    edits=(
        Edit.of(
            Before(
                LOAD,
                anchor="merge(common_state_dict, nonpersistent_state_dict)",
                code="leaked_steps = drop_leaked_state(common_state_dict, sharded_state_dict)",
                uses=("exact.leaked_state.drop_leaked_state",),
            )
        ),
        Edit.of(
            After(LOAD, _MERGE, _SETTLE.format(", process_group"), _USES, given=TAKES_GROUP),
            After(LOAD, _MERGE, _SETTLE.format(""), _USES),
        ),
    ),
)
