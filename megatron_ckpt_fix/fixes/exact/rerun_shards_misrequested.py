from ...engine.fix import After, Change, Edit, Fix, Place
from ._rerun import BRIDGE_LOAD, LM_LOAD


def _requesting(place: Place, anchor: str, options: str, fits: bool, given: str = "") -> Change:
    code = f"""
        if ckpt_type == CheckpointType.GLOBAL:
            gen_sd_rerun_state = rerun_request(
                gen_sd_rerun_state,
                state_dict,
                checkpoint_name,
                {options}.dist_ckpt_strictness,
                fits={fits},
            )
            ignore_rerun_state = ignore_rerun_state or "sharded" not in (gen_sd_rerun_state or ())
    """
    return After(place, anchor, code, ("exact.rerun_state.rerun_request",), given=given)


_IN_LM = "if ckpt_world_size != run_world_size or ... or ...: ..."
_IN_BRIDGE = "if ... and not release and ... and 'rerun_state_machine' in state_dict: ..."

FIX = Fix(
    name="rerun-shards-misrequested",
    title="Ask for the rerun state that the checkpoint holds",
    symptom="With `dist_ckpt_strictness` set to `raise_all`, a load fails on the key "
    "`rerun_state_machine_state`. With a rerun mode on, Megatron-Bridge cannot load on another "
    "number of data-parallel ranks at all. Before megatron-core 0.18.2, stock's save for a "
    "rerun with `ckpt_assume_constant_structure` lacks that key, and cannot be loaded.",
    cause="The rerun state has a shard for each rank, and from megatron-core 0.18.2 on it is saved "
    "even if no rerun is pending. Megatron-LM asks for it only if one is, and the layout is the "
    "same. Megatron-Bridge asks for the shards of this job's ranks, whatever their number was.",
    upstream="Megatron-LM 0.21.0 asks for idle state, but only on the same layout. Present in "
    "Megatron-Bridge 0.8.0.",
    shown_by="test_rerun_state_does_not_stop_a_strict_load",
    reports=("https://github.com/NVIDIA/Megatron-LM/issues/4378",),
    edits=(
        Edit.of(
            _requesting(LM_LOAD, _IN_LM, "checkpoint", True, given="checkpoint = cfg.checkpoint"),
            _requesting(LM_LOAD, _IN_LM, "args", True),
        ),
        Edit.of(_requesting(BRIDGE_LOAD, _IN_BRIDGE, "cfg.checkpoint", False)),
    ),
)
