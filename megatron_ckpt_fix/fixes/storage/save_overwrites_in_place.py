import itertools

from ...engine.fix import After, Before, Edit, Fix, Marker, Place, Replace
from .._places import (
    BRIDGE,
    COMMON_AS_SHARD,
    COMMON_STRATEGY,
    COMMON_WRITES,
    CONFIG_READER,
    FINALISE,
    FINALISER,
    LM,
    SAVE,
    SPLIT,
    TORCH_STRATEGY,
)
from .async_save_shares_host_tensors import COPYING
from .failed_writer_hangs import AT_ONCE, BY_THE_COMMIT

_VALIDATION = "megatron.core.dist_checkpointing.validation"
_WRITE = "sharded_strategy.save(sharded_state_dict, checkpoint_dir)"
_SCHEDULES = [
    f"async_request = sharded_strategy.async_save(sharded_state_dict, checkpoint_dir{more})"
    for more in ("", ", async_strategy")
]
_PREPROCESS = """sharded_state_dict, state_dict = save_preprocess(
    sharded_state_dict, validate_access_integrity, preprocess_common_before_consistancy_check
)"""
_DISCARDING = "with discarding_on_error(checkpoint_dir):"


def _block(head: str, *statements: str) -> str:
    return "\n".join([head, *filter(None, statements)]).replace("\n", "\n    ")


# A tree with a staging folder of its own moves that in one of the three passages that end a save,
# and would move ours away with it. So each must be stock's, apart from what our other fixes add.
_CONFIG = "if torch.distributed.get_rank() == 0:\n    save_config(..., checkpoint_dir)"
_OURS = ("seal(..., ...)", "guarded_save.finish()")
_FINALISERS = [
    _block("def metadata_finalize_fn():", config, "torch.distributed.barrier()", *added)
    for config in (
        _CONFIG,
        *(_block(f"with {each}:", _CONFIG) for each in (AT_ONCE, BY_THE_COMMIT)),
    )
    for count in range(len(_OURS) + 1)
    for added in itertools.permutations(_OURS, count)
]
_SYNCHRONOUS_ENDS = [
    _block("if not async_sharded_save:", _WRITE, "metadata_finalize_fn()", manifest, "return None")
    for manifest in ("", "if verify_integrity: integrity_finalize_fn()")
]
_APPEND = "async_request.finalize_fns.append({}_finalize_fn)"
_ASYNCHRONOUS_ENDS = [
    "\n".join([schedule, _APPEND.format("metadata"), manifest, copying, "return async_request"])
    for schedule in _SCHEDULES
    for manifest in ("", f"if verify_integrity: {_APPEND.format('integrity')}")
    for copying in ("", COPYING)
]


_ANNOUNCE = "staged_save = StagedSave.announce(checkpoint_dir, sharded_strategy{})"
_BEGIN = "checkpoint_dir = staged_save.begin()"
_BEGIN_AT_ONCE = """\
staged_save = StagedSave(checkpoint_dir, sharded_strategy.backend)
checkpoint_dir = staged_save.folder"""
_PLAIN_SAVE = Place(TORCH_STRATEGY, "TorchDistSaveShardedStrategy.save")


def _inserting(anchor: str, code: str, passages: list[str]) -> Edit:
    return Edit.of(*(Before(SAVE, anchor, code, given=passage) for passage in passages))


def _making(*codes: str) -> tuple[Before, ...]:
    anchor, uses = "if content_metadata is not None: ...", ("storage.save.StagedSave",)
    return tuple(
        Before(SAVE, anchor, code, uses, given=end) for code in codes for end in _FINALISERS
    )


def _outermost(statement: str, *contexts: str) -> list[str]:
    """`failed-writer-hangs` may have put it into a block, which a further line would spoil."""
    return [*(_block(f"with {context}:", statement) for context in contexts), statement]


def _watching(what: str, kind: type[After | Before], place: Place, anchor: str) -> Edit:
    """Where the statement is not found, the commit reads the index from its file."""
    code, uses = f"watch_{what}(writer)", (f"storage.written_index.watch_{what}",)
    anchors = _outermost(anchor, "index_failing_together(writer)")
    changes = (kind(place, each, code, uses) for each in anchors)
    return Edit.of(*changes, unless=Marker(place, anchor, absent=True))


def _discarding(place: Place, statement: str, *unless: Marker) -> Edit:
    """Where the statement is not found, the next save clears up: crash safety matters more."""
    code = _block(_DISCARDING, statement)
    change = Replace(place, statement, code, ("storage.leftovers.discarding_on_error",))
    return Edit((change,), (Marker(place, statement, absent=True), *unless))


def _refusing(place: Place, anchor: str, folder: str) -> Before:
    return Before(
        place, anchor, f"refuse_unfinished({folder})", ("storage.last_good.refuse_unfinished",)
    )


FIX = Fix(
    name="save-overwrites-in-place",
    title="Keep the old checkpoint until the new one is complete",
    symptom="A save that is killed, or fills the disk, destroys the checkpoint that it overwrites. "
    "The resulting mix of old and new files may load silently. An unfinished save is reported as "
    "`not a distributed checkpoint`, or is mistaken for another format.",
    cause="The save truncates the old files and writes into them one by one.",
    upstream="Present in 0.21.0.",
    shown_by="test_faults.py",
    edits=(
        Edit(
            _making(_ANNOUNCE.format(", verify_integrity"), _ANNOUNCE.format("")),
            former=_making(_BEGIN_AT_ONCE),
        ),
        Edit.of(
            *(
                Before(SAVE, anchor, _BEGIN)
                for write in (*COMMON_WRITES, COMMON_AS_SHARD)
                for anchor in _outermost(write, AT_ONCE, BY_THE_COMMIT)
            ),
            After(SAVE, SPLIT, _BEGIN),
        ),
        Edit.of(
            Before(
                Place(CONFIG_READER.module, "save_config"),
                anchor="config_path = ...",
                code="checkpoint_dir = staging_of(checkpoint_dir)",
                uses=("joint_save.staging_of",),
            )
        ),
        _watching("index", Before, FINALISER, FINALISE),
        _watching(
            "index", After, _PLAIN_SAVE, "writer = _get_filesystem_writer(..., thread_count=...)"
        ),
        _watching("results", Before, FINALISER, "save_state_dict_async_finalize(pending_save)"),
        _inserting("return None", "staged_save.publish()", _SYNCHRONOUS_ENDS),
        _inserting(
            "return async_request", "staged_save.publish_after(async_request)", _ASYNCHRONOUS_ENDS
        ),
        Edit(
            changes=(
                Before(
                    CONFIG_READER,
                    anchor="config_path = ...",
                    code="finish_save_once(checkpoint_dir)",
                    uses=("storage.interrupted_saves.finish_save_once",),
                ),
            ),
            former=(
                Before(
                    CONFIG_READER,
                    anchor="config_path = ...",
                    code="finish_interrupted_save(checkpoint_dir)",
                    uses=("disk.journal.finish_interrupted_save",),
                ),
            ),
        ),
        Edit.of(
            _refusing(
                Place(_VALIDATION, "verify_checkpoint"),
                "if not check_is_distributed_checkpoint(checkpoint_dir): ...",
                "checkpoint_dir",
            ),
            _refusing(
                Place(_VALIDATION, "verify_checkpoint_and_load_strategy"),
                "saved_config = maybe_load_config(checkpoint_dir)",
                "checkpoint_dir",
            ),
        ),
        *(
            Edit.of(
                _refusing(
                    Place(module, "_get_checkpoint_format"),
                    f"if dist_checkpointing.check_is_distributed_checkpoint({folder}): ...",
                    folder,
                )
            )
            for module, folder in ((LM, "checkpoint_name"), (BRIDGE, "checkpoint_path"))
        ),
        # Other fixes, if they are applied later, put lines of their own into this block.
        _discarding(SAVE, _PREPROCESS, Marker(SAVE, _PREPROCESS, inside=f"{_DISCARDING} ...")),
        *(
            _discarding(SAVE, statement)
            for statement in (
                _WRITE,
                "metadata_finalize_fn()",
                "integrity_finalize_fn()",
                *_SCHEDULES,
            )
        ),
        *(
            _discarding(
                Place(COMMON_STRATEGY, f"{owner}save_common"),
                f"{module}.save(common_state_dict, path)",
                Marker(SAVE, f"{receiver}save_common(state_dict, checkpoint_dir)", absent=True),
            )
            for owner, receiver in (("", ""), ("TorchCommonSaveStrategy.", "common_strategy."))
            for module in ("torch", "msc.torch")
        ),
    ),
)
