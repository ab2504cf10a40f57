"""The samplers and loaders of Megatron-LM and Bridge, which several fixes edit."""

from ...engine.fix import Marker, Place

LM_SAMPLERS = "megatron.training.datasets.data_samplers"
BRIDGE_SAMPLERS = "megatron.bridge.data.samplers"
LM_ITERATORS = Place("megatron.training.training", "build_train_valid_test_data_iterators")
BRIDGE_ITERATORS = Place("megatron.bridge.data.loaders", "build_train_valid_test_data_iterators")
TRAINING_STARTS = "train_data_iterator = _get_iterator(dl_type, train_dataloader)"

BATCH_SAMPLER = Place(BRIDGE_SAMPLERS, "MegatronPretrainingBatchSampler.__iter__")
COUNTS_BATCHES = "self.consumed_samples += self._global_batch_size"


def cyclic_sampler(module: str, method: str = "__iter__") -> Place:
    return Place(module, f"MegatronPretrainingRandomSampler.{method}")


def has_own_generator(module: str) -> Marker:
    return Marker(
        Place(module, "build_pretraining_data_loader"), "loader_generator = torch.Generator()"
    )
