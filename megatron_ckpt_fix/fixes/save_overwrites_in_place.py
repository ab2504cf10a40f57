from ..engine.fix import Before, Edit, Fix, Place
from ._places import BRIDGE, CONFIG_READER, LM, SAVE

_VALIDATION = "megatron.core.dist_checkpointing.validation"


def _refusing(place: Place, anchor: str, folder: str) -> Before:
    return Before(place, anchor, f"refuse_unfinished({folder})", ("unfinished.refuse_unfinished",))


FIX = Fix(
    name="save-overwrites-in-place",
    symptom="A save that is killed, or fills the disk, destroys the checkpoint that it overwrites. "
    "The mix of old and new may load silently. An unfinished save is reported as `not a "
    "distributed checkpoint`, or taken for another format.",
    cause="The save truncates the old files and writes into them one by one.",
    upstream="Present in 0.21.0.",
    edits=(
        Edit.of(
            Before(
                SAVE,
                anchor="if content_metadata is not None: ...",
                code="""
                    staged_save = StagedSave(checkpoint_dir, sharded_strategy.backend)
                    checkpoint_dir = staged_save.folder
                """,
                uses=("staged_save.StagedSave",),
            )
        ),
        Edit.of(Before(SAVE, anchor="return None", code="staged_save.publish()")),
        Edit.of(
            Before(
                SAVE, anchor="return async_request", code="staged_save.publish_after(async_request)"
            )
        ),
        Edit.of(
            Before(
                CONFIG_READER,
                anchor="config_path = ...",
                code="finish_interrupted_save(checkpoint_dir)",
                uses=("journal.finish_interrupted_save",),
            )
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
    ),
)
