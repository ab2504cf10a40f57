from ...engine.fix import After, Before, Edit, Fix, Marker
from ._loaders import BATCH_SAMPLER, COUNTS_BATCHES

_EPOCH = "for idx in range(self.consumed_samples % self.total_samples, self.total_samples): ..."
_REPAIRED = Marker(BATCH_SAMPLER, COUNTS_BATCHES)

FIX = Fix(
    name="batch-sampler-repeats-tail",
    title="Resume Bridge's batch sampler at its place, and begin later epochs at the start",
    symptom="After a resume of a fine-tuning job in Megatron-Bridge, every later epoch silently "
    "leaves out the start of the dataset, and the loss falls as the rest is repeated.",
    cause="The `batch` sampler skips the consumed samples in each epoch, not only in the first. It "
    "also takes an epoch for the dataset's length, although the last batch is dropped or padded.",
    upstream="Repaired in Megatron-Bridge 0.6.2.",
    shown_by="test_the_batch_loader_resumes_in_a_later_epoch",
    reports=(
        "https://github.com/NVIDIA-NeMo/Megatron-Bridge/issues/4565",
        "https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/4601",
    ),
    edits=(
        Edit.of(
            Before(
                BATCH_SAMPLER,
                anchor=_EPOCH,
                code="""
                    if self.consumed_samples:
                        self.consumed_samples = position_in_epoch(self)
                """,
                uses=("exact.samplers.position_in_epoch",),
            ),
            unless=_REPAIRED,
        ),
        Edit.of(
            After(BATCH_SAMPLER, anchor=_EPOCH, code="self.consumed_samples = 0"), unless=_REPAIRED
        ),
    ),
)
