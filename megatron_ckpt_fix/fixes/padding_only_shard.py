from ..engine.fix import Before, Edit, Fix, Marker
from ._places import BUCKET_SAVER, distributed_optimizer

FIX = Fix(
    name="padding-only-shard",
    symptom="With `dp_reshardable` and a small bucket: `AssertionError: empty bucket encountered` "
    "at save, or on 0.21.0 a size mismatch or an `IndexError` at load.",
    cause="A rank whose share of a bucket is all padding has nothing to store. The save refuses "
    "that, and the load drops the empty share but goes on counting buckets as if it were there.",
    upstream="0.21.0 repairs only the save.",
    edits=(
        Edit.of(
            Before(
                BUCKET_SAVER,
                anchor="assert bucket_state, 'empty bucket encountered'",
                code="""
                    if data_parallel_rank * gbuf_local_numel >= gbuf_world_numel_unpadded:
                        continue  # This rank holds only the padding at the end of the bucket.
                """,
            ),
            unless=Marker(BUCKET_SAVER, "if not bucket_state: ..."),
        ),
        Edit.of(
            Before(
                BUCKET_SAVER,
                anchor="state = self.get_parameter_state_dp_reshardable()",
                code="refuse_shares_between_parameters(self)",
                uses=("buckets.refuse_shares_between_parameters",),
            )
        ),
        Edit.of(
            Before(
                distributed_optimizer("load_parameter_state_from_dp_reshardable"),
                anchor="for gbuf_idx, gbuf_range_maps in enumerate(self.gbuf_ranges): ...",
                code="state_dict = with_empty_shares(self, state_dict)",
                uses=("buckets.with_empty_shares",),
            )
        ),
    ),
)
