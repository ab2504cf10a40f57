from ...engine.fix import After, Before, Edit, Fix
from .._places import LOAD, TAKES_GROUP


def _leaving_out(group: str, given: str) -> After:
    return After(
        LOAD,
        anchor="sharded_state_dict, _ = extract_sharded_base(sharded_state_dict)",
        code=f"""
            partial_load = PartialLoad(
                sharded_state_dict, checkpoint_dir, sharded_strategy,
                validate_access_integrity{group},
            )
            sharded_state_dict = partial_load.request
        """,
        uses=("storage.partial_load.PartialLoad",),
        given=given,
    )


FIX = Fix(
    name="new-keys-fail-load",
    title="Let a load lack the keys that MEGATRON_CKPT_FIX_ALLOW_MISSING names",
    symptom="A model with a new part, such as a critic's value head, cannot start from a "
    "checkpoint without that part, unless every missing key is tolerated.",
    cause="`strict` applies to all keys or to none. The fix does nothing until "
    "`MEGATRON_CKPT_FIX_ALLOW_MISSING` is set.",
    upstream="Release 0.21.0 has no such option. slime patches Megatron to skip every missing key.",
    reports=("https://github.com/NVIDIA/Megatron-LM/issues/1032",),
    shown_by="test_allowed_keys_keep_their_values_and_are_listed",
    edits=(
        Edit.of(_leaving_out(", process_group", TAKES_GROUP), _leaving_out("", "")),
        Edit.of(
            Before(
                LOAD,
                anchor="merge(common_state_dict, loaded_state_dict)",
                code="loaded_state_dict = partial_load.completed(loaded_state_dict)",
            )
        ),
    ),
)
