from ...engine.fix import Edit, Fix, Marker, Place, ReplaceEvery
from .._places import BRIDGE, LM

_LOADERS = (
    Place(LM, "read_metadata"),
    Place(LM, "fix_query_key_value_ordering"),
    Place(LM, "_load_base_checkpoint"),
    Place(LM, "load_checkpoint"),
    Place(BRIDGE, "read_metadata"),
    Place(BRIDGE, "_load_base_checkpoint"),
    Place(BRIDGE, "_load_checkpoint_from_path"),
)

FIX = Fix(
    name="failed-load-exits-zero",
    title="Exit with a non-zero status when a checkpoint fails to load",
    symptom="The job prints `could not load the checkpoint` or `Unable to load rng state`, but "
    "ends with exit status 0, so the job scheduler reports success.",
    cause="After these errors, the training loops call `sys.exit()` without a status.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0, except when the checkpoint "
    "is missing. In Megatron-LM, that case was repaired by "
    "https://github.com/NVIDIA/Megatron-LM/pull/6321.",
    reports=("https://github.com/NVIDIA/Megatron-LM/pull/680",),
    shown_by="test_an_empty_tracker_is_an_error_where_stock_exits_with_0",
    edits=tuple(
        Edit.of(
            ReplaceEvery(place, "sys.exit()", 'sys.exit("The checkpoint could not be loaded.")'),
            unless=Marker(place, "sys.exit()", absent=True),
        )
        for place in _LOADERS
    ),
)
