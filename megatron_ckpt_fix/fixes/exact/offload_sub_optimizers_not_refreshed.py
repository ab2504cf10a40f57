from ...engine.fix import After, Edit, Fix, Marker, Replace
from .._places import NO_BUCKET_FORMAT, distributed_optimizer, hybrid_optimizer

_DUMMY_STEP = hybrid_optimizer("dummy_step")
_AT_ZERO_RATE = Marker(_DUMMY_STEP, "group['lr'] = 0.0")
_MOVE = hybrid_optimizer("_move_new_state_to_right_device")


def _refresh_after(loader: str, *unless: Marker) -> Edit:
    place = distributed_optimizer(loader)
    change = After(
        place,
        anchor="for gbuf_idx, gbuf_range_maps in enumerate(self.gbuf_ranges): ...",
        code="""
            if isinstance(self.optimizer, HybridDeviceOptimizer):
                # The sub-optimizers update their own copies of what was just loaded.
                self.optimizer._sync_hdo_state_to_sub_optimizers()
        """,
    )
    repaired = Marker(place, "self.optimizer._sync_hdo_state_to_sub_optimizers()")
    return Edit((change,), (repaired, *unless))


FIX = Fix(
    name="offload-sub-optimizers-not-refreshed",
    title="Pass loaded state on to the CPU offload sub-optimizers",
    symptom="With CPU offload and either `dp_zero_gather_scatter` or the legacy format, the loss "
    "jumps after a resume, because the first update silently puts the weights back near their "
    "initial values.",
    cause="The loaded master weights never reach the copies that the CPU and GPU sub-optimizers "
    "update. Also, the dummy step that allocates their state is a real update on random gradients.",
    upstream="Repaired in 0.21.0. The stale copies are described in "
    "https://github.com/NVIDIA/Megatron-LM/pull/7449.",
    shown_by="offload-gathered",
    edits=(
        _refresh_after("load_parameter_state_from_dp_zero"),
        _refresh_after("load_parameter_state_from_dp_reshardable", NO_BUCKET_FORMAT),
        Edit.of(
            Replace(
                _DUMMY_STEP,
                anchor="param.grad = torch.randn_like(param)",
                code="param.grad = torch.zeros_like(param)",
            ),
            unless=_AT_ZERO_RATE,
        ),
        Edit.of(
            Replace(
                _DUMMY_STEP,
                anchor="self.step()",
                code="allocate_without_update(self)",
                uses=("exact.offload.allocate_without_update",),
            ),
            unless=_AT_ZERO_RATE,
        ),
        # With torch's AdamW on both sides, the class does not tell the device from the host.
        Edit.of(
            Replace(
                _MOVE,
                anchor='self.state[orig_param][k] = state[k] = v.to("cpu")',
                code="""
                    device = "cuda" if optimizer is self.gpu_optimizer else "cpu"
                    self.state[orig_param][k] = state[k] = v.to(device)
                """,
            ),
            unless=Marker(_MOVE, "if optimizer is not self.gpu_optimizer: ..."),
        ),
    ),
)
