from ...engine.fix import After, Edit, Fix, Marker, Passage
from ._loaders import BRIDGE_SAMPLERS, LM_SAMPLERS, cyclic_sampler

_DEALING = (
    "full_bucket_size = (self.total_samples // self.micro_batch_size) * self.micro_batch_size",
    "full_bucket_offset = current_epoch_samples",
    "idx_range_total = torch.randperm(full_bucket_size, generator=g).tolist()",
    "idx_range_active = idx_range_total[full_bucket_offset:]",
    "idx_range = idx_range_active[self.data_parallel_rank :: self.data_parallel_size]",
    "idx_range = [start_idx + x for x in random_idx[bucket_offset:]]",
)
_LISTS = "full_bucket_size", "idx_range_total", "idx_range_active", "idx_range"


def _edits(module: str) -> tuple[Edit, ...]:
    place = cyclic_sampler(module)
    repaired = Marker(
        place, "idx_range_active = idx_range_total[full_bucket_offset:active_total_samples]"
    )
    noting = After(
        cyclic_sampler(module, "__init__"),
        anchor="self.last_batch_size = ...",
        code="self.ckpt_fix_resumed = consumed_samples > 0",
    )
    going_back = After(
        place,
        anchor="current_epoch_samples = self.consumed_samples % active_total_samples",
        code="""
            if vars(self).pop("ckpt_fix_resumed", False) and owes_a_batch(self):
                self.epoch -= 1
                current_epoch_samples = active_total_samples
        """,
        uses=("exact.samplers.owes_a_batch",),
        passages=(Passage(place, _DEALING, only_here=_LISTS),),
    )
    return Edit.of(noting, unless=repaired), Edit.of(going_back, unless=repaired)


FIX = Fix(
    name="cyclic-sampler-drops-extra-batch",
    title="Resume the cyclic sampler with the batch that a rank has left of its epoch",
    symptom="With the `cyclic` loader and no data sharding, a resume at the end of an epoch "
    "silently gives some data-parallel ranks other samples than an uninterrupted run.",
    cause="If the dataset does not divide evenly, the first ranks get one batch more in each epoch "
    "than the count of consumed samples allows for. A resumed sampler leaves that batch out.",
    upstream="Present in Megatron-LM 0.21.0. Megatron-Bridge 0.8.0 no longer deals out that batch, "
    "which changes the order of samples.",
    shown_by="test_a_cyclic_loader_resumes_at_an_epochs_end",
    reports=(
        "https://github.com/NVIDIA/Megatron-LM/pull/7299",
        "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5944",
    ),
    edits=(*_edits(LM_SAMPLERS), *_edits(BRIDGE_SAMPLERS)),
)
