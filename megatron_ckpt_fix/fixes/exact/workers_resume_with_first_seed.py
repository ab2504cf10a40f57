from ...engine.fix import After, Edit, Fix, Marker, Place
from ._loaders import BRIDGE_SAMPLERS, LM_SAMPLERS

_NEW_SAMPLER = """
    batch_sampler = MegatronPretrainingRandomSampler(
        dataset, total_samples=..., consumed_samples=consumed_samples, micro_batch_size=...,
        data_parallel_rank=..., data_parallel_size=..., data_sharding=...,
    )
"""


def _edit(module: str, options: str, unless: Marker) -> Edit:
    return Edit.of(
        After(
            Place(module, "build_pretraining_data_loader"),
            anchor=_NEW_SAMPLER,
            code=f"""
                if consumed_samples and {options}num_workers and not {options}persistent_workers:
                    seed_as_in_the_pass_before(batch_sampler)
            """,
            uses=("exact.samplers.seed_as_in_the_pass_before",),
        ),
        unless=unless,
    )


FIX = Fix(
    name="workers-resume-with-first-seed",
    title="Give a resumed loader's workers the seed that an uninterrupted run gives them",
    symptom="With a `RandomSeedDataset` and workers that are not persistent, a resume in the third "
    "epoch or later silently augments the samples as the first epoch did.",
    cause="Workers copy the dataset before the sampler sets its epoch, so they have the seed of "
    "the epoch before. In a resumed job no epoch has come before.",
    upstream="Present in Megatron-LM 0.21.0, the first whose workers need not be persistent. "
    "Repaired in Megatron-Bridge 0.8.0.",
    shown_by="test_a_seeded_dataset_is_augmented_as_in_an_unbroken_run",
    reports=("https://github.com/NVIDIA-NeMo/Megatron-Bridge/pull/5762",),
    edits=(
        _edit(
            LM_SAMPLERS,
            "dataloader_cfg.",
            unless=Marker.never_mentions(LM_SAMPLERS, ".persistent_workers"),
        ),
        _edit(
            BRIDGE_SAMPLERS,
            "",
            unless=Marker(
                Place(BRIDGE_SAMPLERS, "RandomSeedDataset.set_epoch"),
                "self.curr_seed.value = self.base_seed + epoch",
            ),
        ),
    ),
)
