from ...engine.fix import Edit, Fix, Marker, Place, Replace

_READER = Place("megatron.core.dist_checkpointing.exchange_utils", "_load_pg_dist_cache")

FIX = Fix(
    name="plan-cache-read-unchecked",
    title="Restrict what the plan cache may unpickle",
    symptom="Loading a `pg_dist_*.pkl` file from the optional plan cache "
    "(`--ckpt-pg-tensors-cache-path`) can silently run arbitrary code.",
    cause="The file is read with plain `pickle.load`.",
    upstream="Present in 0.21.0. A repair is proposed in "
    "https://github.com/NVIDIA/Megatron-LM/pull/6702.",
    shown_by="test_the_plan_cache",
    edits=(
        Edit.of(
            Replace(
                _READER,
                anchor="return pickle.load(f)",
                code="return read_plan_cache(f)",
                uses=("storage.single_files.read_plan_cache",),
            ),
            unless=Marker.lacks(_READER),
        ),
    ),
)
