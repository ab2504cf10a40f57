from ...engine.fix import Edit, Fix, Replace
from .._places import LOAD, TAKES_GROUP

_VALIDATION = """\
sharded_state_dict, missing_keys, unexpected_keys = validate_integrity_and_strict_load(
    sharded_state_dict, strict, validate_access_integrity,
    local_metadata, global_metadata, ckpt_sharded_metadata,
)"""
_NAMING = """with naming_mismatches(
    checkpoint_dir, sharded_state_dict, global_metadata, ckpt_sharded_metadata,
    strict, sharded_strategy, validate_access_integrity{},
):
"""


def _naming(group: str, given: str) -> Replace:
    code = _NAMING.format(group) + "".join(f"    {line}\n" for line in _VALIDATION.splitlines())
    return Replace(LOAD, _VALIDATION, code, ("storage.absent_keys.naming_mismatches",), given=given)


FIX = Fix(
    name="strict-mismatch-unexplained",
    title="Say on every rank why a strict load fails, and how to go on",
    symptom="Under `raise_all`, a load with `--finetune`, `--no-load-optim` or `--no-load-rng` "
    "fails with `Some keys found in the checkpoint are missing in the provided sharded state "
    "dict`. With `Unexpected keys`, the ranks that do not ask for them go on waiting.",
    cause="The strict check lists keys without saying which part or option they belong to, and "
    "each rank looks only for the keys that it asks for.",
    upstream="Present in 0.21.0.",
    shown_by="test_a_strict_load_fails_on_every_rank_and_names_the_option",
    needs=("checkpoint-read-unchecked",),
    edits=(Edit.of(_naming(", process_group", TAKES_GROUP), _naming("", "")),),
)
