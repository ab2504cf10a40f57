from ...engine.fix import Before, Edit, Fix, Place
from ._loaders import (
    BRIDGE_ITERATORS,
    BRIDGE_SAMPLERS,
    LM_ITERATORS,
    LM_SAMPLERS,
    has_own_generator,
)


def _edit(place: Place, samplers: str) -> Edit:
    return Edit.of(
        Before(
            place,
            anchor="return RerunDataIterator(iter(cyclic_iter(dataloader)))",
            code="dataloader = without_extra_draw(dataloader)",
            uses=("exact.samplers.without_extra_draw",),
        ),
        unless=has_own_generator(samplers),
    )


FIX = Fix(
    name="cyclic-loader-advances-host-rng",
    title="Keep the restored CPU RNG state when a cyclic loader starts within an epoch",
    symptom="With the `cyclic` or `batch` loader, torch's CPU random number generator silently "
    "gives different numbers after a resume than in an uninterrupted run.",
    cause="The resumed loader draws a seed at its first batch. An uninterrupted run draws one "
    "only when an epoch begins, or with persistent workers only once.",
    upstream="Repaired in Megatron-LM 0.20.1 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_cyclic_loader_draws_as_in_an_unbroken_run",
    edits=(_edit(LM_ITERATORS, LM_SAMPLERS), _edit(BRIDGE_ITERATORS, BRIDGE_SAMPLERS)),
)
