from ...engine.fix import After, Edit, Fix, Marker, Passage, Place
from .._places import TORCH_STRATEGY, distributed_optimizer

_DESCRIBE = distributed_optimizer("sharded_state_dict")
_DEFAULT = "sharding_type = (metadata or {}).get(..., 'fully_sharded_model_space')"
# A tree that picks a format of its own must go on finding its checkpoints.
_NO_OTHER_CHOICE = Passage(
    _DESCRIBE,
    (_DEFAULT, "if sharding_type == 'fully_reshardable': ..."),
    only_here=("sharding_type",),
)
_REFUSED = Marker(
    Place("megatron.core.dist_checkpointing.mapping", "ShardedTensor.validate_metadata_integrity"),
    "if self.flattened_range is not None: raise ...",
)
_UNWRAP = Place(TORCH_STRATEGY, "_unwrap_pyt_sharded_tensor")
_SUPPORTED = Marker(_UNWRAP, "if mcore_sh_ten.flattened_range is not None: ...")
_NEVER_FLATTENS = Passage(
    _UNWRAP,
    (
        "ten = sh.tensor\n"
        "for _ in range(mcore_sh_ten.prepend_axis_num): ...\n"
        "ret_tensors.append(ten)",
    ),
)

FIX = Fix(
    name="default-format-unsupported",
    title="Default to an optimizer format that can be saved and loaded",
    symptom="If the metadata has no `distrib_optim_sharding_type`, a save or load fails with "
    "`CheckpointingException: ShardedTensor.flattened_range is not supported`.",
    cause="The default optimizer format is still `fully_sharded_model_space`, which needs "
    "`flattened_range`, a feature that has been removed. The fix makes `fully_reshardable` the "
    "default, and raises a clear error if the old format is requested.",
    upstream="Present in 0.21.0. Release 0.15.3 still supports the old format, if it runs with "
    "NumPy 1 as it requires. The feature was removed by "
    "https://github.com/NVIDIA/Megatron-LM/pull/2126.",
    reports=("https://github.com/areal-project/AReaL/issues/1341",),
    shown_by="native-default-format",
    edits=(
        Edit.of(
            After(
                _DESCRIBE,
                anchor=_DEFAULT,
                code="""
                    metadata = metadata or {}
                    sharding_type = supported_format(sharding_type, metadata)
                """,
                uses=("exact.default_format.supported_format",),
                passages=(_NO_OTHER_CHOICE,),
            ),
            unless=_REFUSED._replace(absent=True),
        ),
        # Some forks only lift the refusal. What they then save on one rank does not load.
        Edit(
            changes=(
                After(
                    _DESCRIBE,
                    anchor=_DEFAULT,
                    code="""
                        if "distrib_optim_sharding_type" not in (metadata or {}):
                            metadata, sharding_type = metadata or {}, "fully_reshardable"
                    """,
                    passages=(_NO_OTHER_CHOICE, _NEVER_FLATTENS),
                ),
            ),
            unless=(_REFUSED, _SUPPORTED),
        ),
    ),
)
