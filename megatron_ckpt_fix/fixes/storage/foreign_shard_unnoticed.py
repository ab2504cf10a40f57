from ...engine.fix import After, Edit, Fix
from .._places import REMOVER, SAVE

FIX = Fix(
    name="foreign-shard-unnoticed",
    title="Refuse a checkpoint that holds a file from another save",
    symptom="Silent. A checkpoint loads although one of its files is from another save, as after "
    "an interrupted copy.",
    cause="Nothing ties a checkpoint's files to each other, and every save of a run has the same "
    "names and offsets.",
    upstream="Present in 0.21.0. From 0.17.1 the optional `integrity.json` notices it, by reading "
    "the whole checkpoint again on one rank.",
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
