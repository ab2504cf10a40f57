from ...engine.fix import After, Edit, Fix, Replace
from ._loaders import BRIDGE_SAMPLERS, LM_SAMPLERS, cyclic_sampler


def _edits(module: str) -> tuple[Edit, ...]:
    place = cyclic_sampler(module)
    warning = After(
        cyclic_sampler(module, "__init__"),
        anchor="self.last_batch_size = ...",
        code="""
            if data_sharding and consumed_samples % self.micro_batch_times_data_parallel_size:
                warn_of_other_shards(self)
        """,
        uses=("exact.samplers.warn_of_other_shards",),
    )
    allowing = Replace(
        place,
        anchor="assert current_epoch_samples % self.micro_batch_times_data_parallel_size == 0",
        code="""
            # After a change of size, each epoch's last batch is filled from its first samples.
            overhang = current_epoch_samples % self.micro_batch_times_data_parallel_size
        """,
    )
    sharded = After(
        place,
        anchor="random_idx = torch.randperm(bucket_size, generator=g).tolist()",
        code="""
            if overhang:
                random_idx.extend(random_idx[: overhang // self.data_parallel_size])
        """,
    )
    unsharded = (
        After(
            place,
            anchor=f"idx_range_active = idx_range_total[full_bucket_offset:{end}]",
            code="""
                if overhang:
                    filled = (idx_range_total * 2)[: active_total_samples + overhang]
                    idx_range_active[:] = filled[full_bucket_offset:]
            """,
        )
        for end in ("", "active_total_samples")
    )
    return Edit.of(warning), Edit.of(allowing), Edit.of(sharded), Edit.of(*unsharded)


FIX = Fix(
    name="cyclic-sampler-refuses-new-batch-size",
    title="Let the cyclic sampler resume in the middle of a batch",
    symptom="With the `cyclic` loader, a resume with another micro batch size or data-parallel "
    "size ends in a bare `AssertionError`. Bridge validates with that loader by default.",
    cause="The sampler requires the count of consumed samples to be a multiple of the product of "
    "the two new sizes.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_cyclic_loader_goes_on_with_another_batch_size",
    edits=(*_edits(LM_SAMPLERS), *_edits(BRIDGE_SAMPLERS)),
)
