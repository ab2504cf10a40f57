from ...engine.fix import Before, Edit, Fix, Marker, Place

_RESET = Place("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam.reset_sharded_param")

FIX = Fix(
    name="fsdp2-stale-state-dict",
    title="Keep an FSDP2 shard's storage if it is already padded",
    symptom="Under FSDP2, a `state_dict()` that was taken before the first forward pass silently "
    "keeps the initial values of the last rank's shard, so every save of it writes old weights.",
    cause="If a parameter does not divide evenly among the ranks, the first forward pass pads its "
    "shard again, although it is padded already. That moves the shard to new memory, while the "
    "state dict still points to the old memory.",
    upstream="This is a fault of torch, not of Megatron. It is present in torch 2.8.0, and not in "
    "2.13.0. Repaired by https://github.com/pytorch/pytorch/pull/163130.",
    shown_by="test_the_fix",
    edits=(
        Edit(
            changes=(
                Before(
                    _RESET,
                    anchor="padded_sharded_size = self.padded_sharded_param_size",
                    code="""
                        padded = self._sharded_param_data
                        if type(padded) is type(local_tensor) is torch.Tensor:
                            address = padded.untyped_storage().data_ptr()
                            if address and address == local_tensor.untyped_storage().data_ptr():
                                self._sharding_spec = self.sharded_param._spec
                                return
                    """,
                ),
            ),
            unless=(Marker(_RESET, "same_local_tensor = False"), Marker.lacks(_RESET)),
        ),
    ),
)
