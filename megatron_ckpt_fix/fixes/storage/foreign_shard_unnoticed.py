from ...engine.fix import After, Edit, Fix
from .._places import REMOVER, SAVE

FIX = Fix(
    name="foreign-shard-unnoticed",
    title="Refuse a checkpoint that holds a file from another save",
    symptom="A checkpoint loads silently although one of its files comes from another save, for "
    "example after an interrupted copy.",
    cause="Nothing records which files belong to the same save, and every save of a run uses the "
    "same file names and offsets.",
    upstream="Present in 0.21.0. From 0.17.1, the optional `integrity.json` detects it, but one "
    "rank has to read the whole checkpoint again.",
    shown_by="test_only_the_sidecar_tells_a_foreign_shard",
    needs=("checkpoint-read-unchecked",),
    edits=(
        Edit.of(
            After(
                REMOVER,
                anchor="fs_writer.fs.rm_file(old_path)",
                code="reseal_index(checkpoint_dir)",
                uses=("storage.sealing.reseal_index",),
            )
        ),
        Edit.of(
            After(
                SAVE,
                anchor="torch.distributed.barrier()",
                inside="def metadata_finalize_fn(): ...",
                code="seal(checkpoint_dir, sharded_strategy.backend)",
                uses=("storage.sealing.seal",),
            )
        ),
    ),
)
