from ...engine.fix import Before, Edit, Fix, Marker, Place
from ._loaders import BRIDGE_ITERATORS, LM_ITERATORS, LM_SAMPLERS, TRAINING_STARTS


def _counting(place: Place, code: str) -> Before:
    return Before(
        place,
        anchor=TRAINING_STARTS,
        code=code,
        uses=("exact.samplers.count_whole_steps",),
    )


FIX = Fix(
    name="ramp-up-rewinds-sampler",
    title="Resume a sampler of global batches by the number of steps after a ramp-up",
    symptom="If the batch size has been ramped up, a resume with Bridge's `batch` loader or with "
    "hybrid context parallelism silently reads samples again.",
    cause="These samplers yield the full global batch in every step, while the loop counts the "
    "smaller batch of the ramp-up. The resume goes by that count.",
    upstream="Megatron-LM 0.21.0 has dropped that sampler. Megatron-Bridge 0.8.0 is unchanged, but "
    "megatron-core ignores its `rampup_batch_size` from 0.18.2 on.",
    shown_by="test_a_ramp_up_does_not_rewind_the_batch_loader",
    edits=(
        Edit.of(
            _counting(
                LM_ITERATORS,
                """
                    if not args.phase_transition_iterations:  # Phases go by the steps already.
                        count_whole_steps(train_dataloader, args.iteration)
                """,
            ),
            unless=Marker.never_mentions(LM_SAMPLERS, "HybridCPMegatronPretrainingSampler"),
        ),
        Edit.of(
            _counting(BRIDGE_ITERATORS, "count_whole_steps(train_dataloader, train_state.step)")
        ),
    ),
)
