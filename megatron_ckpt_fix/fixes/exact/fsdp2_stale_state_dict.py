from ...engine.fix import Before, Edit, Fix, Marker, Place

_RESET = Place("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam.reset_sharded_param")

FIX = Fix(
    name="fsdp2-stale-state-dict",
    title="Keep an FSDP2 shard's storage if it is already padded",
    symptom="Silent. Under FSDP2, a `state_dict()` that was taken before the first forward pass "
    "keeps the initial values of the last rank's shard, so every save of it writes old weights.",
    cause="A shard that does not divide evenly is padded again at the first forward pass, into new "
    "memory, although it is padded already.",
    upstream="A fault of torch, not of Megatron. Present in torch 2.8.0, and not in 2.13.0.",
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
