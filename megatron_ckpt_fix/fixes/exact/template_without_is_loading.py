from ...engine.fix import Before, Edit, Fix, Passage, Place
from .._places import distributed_optimizer, float16_optimizer, fp32_optimizer

_ALLOCATE = "allocate_state(self)"
_DISTRIBUTED = distributed_optimizer("sharded_state_dict")
_RELOAD = distributed_optimizer("_copy_model_params_to_main_params")
_PRECISION_AWARE = "if self.config.use_precision_aware_optimizer_no_fp8_or_ds_fp8: {}"
_ON_THE_DEVICE = Passage(
    distributed_optimizer("load_state_dict"),
    (
        "init_shard = lambda dtype=torch.float32: "
        "torch.empty((numel,), dtype=dtype, device=torch.cuda.current_device())",
    ),
    only_here=("init_shard",),
)


def _allocating(place: Place, code: str = _ALLOCATE, *passages: Passage) -> Before:
    anchor = "state_dict = self.state_dict()"
    return Before(place, anchor, code, ("exact.fresh_state.allocate_state",), passages=passages)


FIX = Fix(
    name="template-without-is-loading",
    title="Allocate optimizer state even when is_loading is not passed",
    symptom="If `sharded_state_dict` is called without `is_loading=True`, a resume silently "
    "restarts Adam's moments from zero, or fails with `KeyError: 'exp_avg'`. A checkpoint that is "
    "saved before the first update lacks the moments too.",
    cause="Only that flag makes a new optimizer allocate its state. Without it, the optimizer's "
    "state dict has no moments, so they are neither loaded nor saved.",
    upstream="Present in 0.21.0.",
    reports=("https://github.com/areal-project/AReaL/pull/1468",),
    shown_by="unflagged",
    edits=(
        Edit.of(
            _allocating(_DISTRIBUTED, _ALLOCATE, _ON_THE_DEVICE),
            # A fork that allocates for a load in its own way, say on the host, goes on doing so.
            _allocating(_DISTRIBUTED, f"if not is_loading:\n    {_ALLOCATE}"),
        ),
        Edit.of(_allocating(float16_optimizer("sharded_state_dict"))),
        Edit.of(_allocating(fp32_optimizer("sharded_state_dict"))),
        # State now exists earlier, and its masters must follow a later load of the weights alone.
        Edit.of(
            Before(
                _RELOAD,
                anchor="return",
                inside=_PRECISION_AWARE.format("..."),
                code="reload_fused_masters(self.optimizer)",
                uses=("exact.fresh_state.reload_fused_masters",),
                passages=(Passage(_RELOAD, (_PRECISION_AWARE.format("return"),)),),
            )
        ),
    ),
)
