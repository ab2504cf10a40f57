from ...engine.fix import After, Before, Edit, Fix, Marker, Place, Replace
from .._places import (
    COMMON_READERS,
    CONFIG_READER,
    LOAD,
    REMOVER,
    SAVE,
    SERIALIZATION,
    TAKES_GROUP,
    TORCH_STRATEGY,
)

_COMMON_LOADER = Place(SERIALIZATION, "load_common_state_dict")

_GROUPS = (", process_group", TAKES_GROUP), ("", "")
_COMMON_READS = (
    "common_strategy.load_common(checkpoint_dir)",
    "load_common(checkpoint_dir)",
    "load_common_state_dict(checkpoint_dir)",
    """load_common_state_dict(
        checkpoint_dir, cache_metadata=getattr(sharded_strategy, "cache_metadata", False)
    )""",
)


def _if_local(call: str) -> tuple[str, tuple[str, ...]]:
    helper = call.partition("(")[0]
    code = f"if is_local(checkpoint_dir):\n    return {call}"
    return code, ("paths.is_local", f"storage.load.{helper}")


def _sharing(strategy_arguments: str, group: str, given: str = "") -> Replace:
    load = f"loaded_state_dict = sharded_strategy.load({strategy_arguments})"
    code = f"with refusals_shared(sharded_strategy, validate_access_integrity{group}):\n    {load}"
    return Replace(LOAD, load, code, ("storage.load.refusals_shared",), given=given)


def _beginning(read: str, group: str, given: str) -> Replace:
    statement = f"common_state_dict = {read}"
    arguments = f"checkpoint_dir, sharded_strategy, validate_access_integrity{group}"
    code = f"with load_begun({arguments}):\n    {statement}"
    return Replace(LOAD, statement, code, ("storage.load.load_begun",), given=given)


def _listing_keys(arguments: str) -> Edit:
    """Spares a strict load a second read of the index. A tree may have neither form."""
    statement = f"ckpt_sharded_metadata = load_sharded_metadata({arguments})"
    code = f"with load_continued():\n    {statement}"
    return Edit.of(
        Replace(LOAD, statement, code, ("storage.load.load_continued",)),
        unless=Marker(LOAD, statement, absent=True),
    )


FIX = Fix(
    name="checkpoint-read-unchecked",
    title="Verify checksums and restrict pickles in torch_dist loads",
    symptom="A `torch_dist` checkpoint with flipped or zeroed bytes loads silently, and its "
    "pickles can run arbitrary code. Other damage fails with `PytorchStreamReader failed` or "
    "`UnpicklingError`, without naming the file. A load that runs during a save may mix data from "
    "two saves.",
    cause="torch does not check the CRC-32 that it stores with each item. The `.metadata` index, "
    "the sharded objects and, from 0.19.2, the common (non-sharded) state are unpickled without "
    "restriction.",
    upstream="Present in 0.21.0, which restricts unpickling only for the index.",
    shown_by="test_faults.py",
    edits=(
        Edit.of(
            *(
                Before(
                    Place(TORCH_STRATEGY, "_get_filesystem_reader"),
                    "if MultiStorageClientFeature.is_enabled(): ...",
                    *_if_local(f"CheckedReader(checkpoint_dir{more})"),
                )
                for more in (", cache_metadata", "")
            )
        ),
        Edit.of(
            Replace(
                REMOVER,
                anchor="fs_reader = FileSystemReader(checkpoint_dir)",
                code="fs_reader = CheckedReader(checkpoint_dir)",
                uses=("storage.load.CheckedReader",),
            )
        ),
        Edit.of(
            After(
                CONFIG_READER,
                anchor="config_path = ...",
                code="refuse_damaged_config(checkpoint_dir)",
                uses=("storage.load.refuse_damaged_config",),
            )
        ),
        Edit.of(
            *(
                After(place, "load_path = ...", *_if_local("read_common_file(checkpoint_dir)"))
                for place in COMMON_READERS
            )
        ),
        Edit.of(
            After(
                _COMMON_LOADER,
                "unique_key = ...",
                *_if_local("read_common_item(checkpoint_dir, unique_key, cache_metadata)"),
                given="torch.distributed.checkpoint.load(..., storage_reader="
                "_get_filesystem_reader(..., cache_metadata=cache_metadata), no_dist=...)",
            ),
            After(
                _COMMON_LOADER,
                "unique_key = ...",
                *_if_local("read_common_item(checkpoint_dir, unique_key)"),
            ),
            unless=Marker(SAVE, "sharded_state_dict['common_state'] = ...", absent=True),
        ),
        Edit.of(
            After(
                SAVE,
                anchor="sharded_state_dict, state_dict = save_preprocess(..., ..., ...)",
                code="warn_of_untrusted(sharded_state_dict, state_dict)",
                uses=("storage.unknown_names.warn_of_untrusted",),
            )
        ),
        Edit.of(
            *(
                _sharing(f"sharded_state_dict, checkpoint_dir{more}", group, given)
                for group, given in _GROUPS
                for more in ("", ", async_strategy")
            )
        ),
        _listing_keys("checkpoint_dir, sharded_strategy, common_strategy"),
        _listing_keys("str(checkpoint_dir), sharded_strategy"),
        Edit.of(*(_beginning(read, *group) for group in _GROUPS for read in _COMMON_READS)),
    ),
)
