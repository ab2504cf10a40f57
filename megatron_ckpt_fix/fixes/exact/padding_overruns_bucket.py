from ...engine.fix import Edit, Fix, Marker, Replace
from .._places import BUCKET_SAVER, NO_BUCKET_FORMAT

FIX = Fix(
    name="padding-overruns-bucket",
    title="End the saved padding at the bucket's unpadded size",
    symptom="With `dp_reshardable`, often with tied embeddings and pipeline parallelism, a save "
    "fails with `Failed to validate global plan`.",
    cause="The padding that is saved after a bucket's last parameter runs to the end of the rank's "
    "padded shard. That is past the end of the stored tensor, which has the bucket's unpadded "
    "size.",
    upstream="Repaired in 0.20.1.",
    reports=("https://github.com/NVIDIA/Megatron-LM/pull/5898",),
    shown_by="tied-pp2",
    edits=(
        Edit(
            changes=(
                Replace(
                    BUCKET_SAVER,
                    anchor="next_param_start = gbuf_local_numel",
                    code="""
                        next_param_start = min(
                            gbuf_local_numel,
                            gbuf_world_numel_unpadded - data_parallel_rank * gbuf_local_numel,
                        )
                    """,
                ),
            ),
            unless=(Marker(BUCKET_SAVER, "next_param_start = max(0, ...)"), NO_BUCKET_FORMAT),
        ),
    ),
)
