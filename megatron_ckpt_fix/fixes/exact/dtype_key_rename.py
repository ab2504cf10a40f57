from ...engine.fix import After, Edit, Fix, Marker, Replace
from .._places import LOAD, distributed_optimizer

_OLD_SPELLING = Marker(
    distributed_optimizer("sharded_state_dict"),
    "self._checkpoint_version_for_load = ...",
    absent=True,
)

FIX = Fix(
    name="dtype-key-rename",
    title="Load dp_reshardable checkpoints that use the older dtype keys",
    symptom="An older `dp_reshardable` checkpoint fails to load on 0.20.1 or later. The error "
    "names a missing key that contains `dtype_param_torch:bfloat16`.",
    cause="Release 0.20.1 renamed the keys of the optimizer's buckets, and it translates the old "
    "names only if the caller passes the checkpoint's version. The fix looks in the checkpoint to "
    "see which names it uses.",
    upstream="Present from 0.20.1 to 0.21.0.",
    shown_by="test_a_checkpoint_of_the_release_before",
    edits=(
        Edit.of(
            After(
                LOAD,
                anchor="sharded_state_dict, _ = extract_sharded_base(sharded_state_dict)",
                code="use_stored_dtype_keys(sharded_state_dict, common_state_dict, checkpoint_dir)",
                uses=("exact.dtype_keys.use_stored_dtype_keys",),
            ),
            unless=_OLD_SPELLING,
        ),
        Edit.of(
            Replace(
                distributed_optimizer("load_state_dict"),
                anchor="self._back_compat_normalize_loaded_dtype_keys("
                "param_state, self._checkpoint_version_for_load)",
                code="""
                    # Keys that are current already stay as they are, so assume the old version.
                    self._back_compat_normalize_loaded_dtype_keys(param_state, 3.0)
                """,
            ),
            unless=_OLD_SPELLING,
        ),
    ),
)
