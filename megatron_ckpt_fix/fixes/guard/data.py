from ...engine.fix import Before, Edit, Fix, Place


def _noting(module: str) -> Edit:
    return Edit.of(
        Before(
            Place(module, "build_train_valid_test_data_iterators"),
            anchor="return train_data_iterator, ..., ...",
            code="note_loader(train_data_iterator, train_dataloader)",
            uses=("guard.same_run.data.note_loader",),
        )
    )


FIX = Fix(
    name="guard-data",
    title="Check that a job resumes with the samples that it would have read next",
    symptom="In Megatron-LM and Megatron-Bridge, a resume with another seed, split, dataset or "
    "number of iterations repeats some samples and skips others, with no warning.",
    cause="A checkpoint holds only the number of consumed samples. The fix shows the guard the "
    "dataset and its sampler, so that it can fingerprint the next samples.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_other_samples_are_noticed_with_their_cause",
    needs=("guard", "guard-settings", "guard-position"),
    edits=(_noting("megatron.training.training"), _noting("megatron.bridge.data.loaders")),
)
