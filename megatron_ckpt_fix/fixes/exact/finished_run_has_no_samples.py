from ...engine.fix import Before, Edit, Fix, Place, Replace
from ._loaders import (
    BRIDGE_ITERATORS,
    BRIDGE_SAMPLERS,
    LM_ITERATORS,
    LM_SAMPLERS,
    TRAINING_STARTS,
)


def _allowing(module: str) -> Edit:
    return Edit.of(
        Replace(
            Place(module, "MegatronPretrainingSampler.__init__"),
            anchor="assert self.consumed_samples < self.total_samples, ...",
            code="""
                assert self.consumed_samples <= self.total_samples, (
                    f"no samples left to consume: {self.consumed_samples}, {self.total_samples}"
                )
            """,
        )
    )


def _refusing(place: Place, arguments: str, validation: str = "valid_dataloaders") -> Before:
    return Before(
        place,
        anchor=TRAINING_STARTS,
        code=f"""
            refuse_if_spent(train_dataloader, {arguments})
            refuse_spent_validation({validation})
        """,
        uses=("exact.samplers.refuse_if_spent", "exact.samplers.refuse_spent_validation"),
    )


FIX = Fix(
    name="finished-run-has-no-samples",
    title="Load a run that has read all its samples, if it trains no further",
    symptom="A job that is restarted from its last checkpoint, to evaluate it or because it was "
    "queued again, fails with `no samples left to consume`.",
    cause="The `single` sampler requires a sample to be left, even if no step is.",
    upstream="Present in Megatron-LM 0.21.0 and Megatron-Bridge 0.8.0.",
    shown_by="test_a_run_that_has_read_all_its_samples_loads",
    edits=(
        _allowing(LM_SAMPLERS),
        Edit.of(
            _refusing(LM_ITERATORS, "cfg.train.train_iters, get_train_state().iteration"),
            _refusing(LM_ITERATORS, "args.train_iters, args.iteration"),
            _refusing(LM_ITERATORS, "args.train_iters, args.iteration", "valid_dataloader"),
        ),
        _allowing(BRIDGE_SAMPLERS),
        Edit.of(
            _refusing(
                BRIDGE_ITERATORS, "cfg.train.train_iters, train_state.step, cfg", "valid_dataloader"
            )
        ),
    ),
)
