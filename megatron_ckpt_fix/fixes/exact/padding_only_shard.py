from ...engine.fix import Before, Edit, Fix, Marker, Passage
from .._places import BUCKET_SAVER, NO_BUCKET_FORMAT, distributed_optimizer

_REFUSAL = "assert bucket_state, 'empty bucket encountered'"
# Either shows that the tree has no way of its own to store such a share.
_CANNOT_STORE = (
    f"sharded_bucket_key = ...\n{_REFUSAL}",
    "assert _is_trailing_padding_only_shard(..., ..., ...), ...",
)

FIX = Fix(
    name="padding-only-shard",
    title="Save and load buckets of which a rank holds only padding",
    symptom="With `dp_reshardable` and a small bucket, a save fails with `AssertionError: empty "
    "bucket encountered`. On 0.21.0 the load fails instead, with a size mismatch or an "
    "`IndexError`.",
    cause="A rank whose shard of a bucket is all padding has nothing to store, and the save treats "
    "that as an error. The load drops the empty shard, but goes on numbering the buckets as if it "
    "were there.",
    upstream="Release 0.21.0 repairs only the save.",
    reports=("https://github.com/NVIDIA/Megatron-LM/pull/6191",),
    shown_by="small-buckets-dp3",
    edits=(
        Edit(
            changes=(
                Before(
                    BUCKET_SAVER,
                    anchor=_REFUSAL,
                    code="""
                        if data_parallel_rank * gbuf_local_numel >= gbuf_world_numel_unpadded:
                            continue  # This rank holds only the padding at the end of the bucket.
                    """,
                ),
            ),
            unless=(Marker(BUCKET_SAVER, "if not bucket_state: ..."), NO_BUCKET_FORMAT),
        ),
        Edit.of(
            *(
                Before(
                    BUCKET_SAVER,
                    anchor="state = self.get_parameter_state_dp_reshardable()",
                    code="refuse_shares_between_parameters(self)",
                    uses=("exact.buckets.refuse_shares_between_parameters",),
                    passages=(Passage(BUCKET_SAVER, (statements,)),),
                )
                for statements in _CANNOT_STORE
            ),
            unless=NO_BUCKET_FORMAT,
        ),
        Edit.of(
            Before(
                distributed_optimizer("load_parameter_state_from_dp_reshardable"),
                anchor="for gbuf_idx, gbuf_range_maps in enumerate(self.gbuf_ranges): ...",
                code="state_dict = with_empty_shares(self, state_dict)",
                uses=("exact.buckets.with_empty_shares",),
            ),
            unless=NO_BUCKET_FORMAT,
        ),
    ),
)
