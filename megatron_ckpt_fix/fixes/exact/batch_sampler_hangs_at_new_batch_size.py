from ...engine.fix import Before, Edit, Fix, Marker
from ._loaders import BATCH_SAMPLER, COUNTS_BATCHES

FIX = Fix(
    name="batch-sampler-hangs-at-new-batch-size",
    title="Let Bridge's batch sampler finish an epoch that it resumed with another batch size",
    symptom="After a resume with another global batch size, a fine-tuning job in Megatron-Bridge "
    "hangs at the end of the epoch.",
    cause="The samples that are left do not fill a batch, so the `batch` sampler's count never "
    "reaches the next epoch, and the loop asks it again forever.",
    upstream="Present in Megatron-Bridge 0.6.2 and 0.8.0.",
    shown_by="test_the_batch_loader_goes_on_with_another_batch_size",
    edits=(
        Edit.of(
            Before(
                BATCH_SAMPLER,
                anchor="idx_order = idx_order[current_epoch_samples:]",
                code="""
                    if current_epoch_samples % self._global_batch_size:
                        idx_order = with_last_batch_filled(self, idx_order)
                """,
                uses=("exact.samplers.with_last_batch_filled",),
                given="active_total_samples = self._active_total_samples()",
            ),
            unless=Marker(BATCH_SAMPLER, COUNTS_BATCHES, absent=True),
        ),
    ),
)
