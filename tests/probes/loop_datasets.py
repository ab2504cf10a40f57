"""Habits that give a loop another dataset. Each takes the loop's module."""

import importlib

import torch


class _Augmented(torch.utils.data.Subset):
    __getitems__ = None

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if isinstance(sample, dict):
            return sample | {"tokens": sample["tokens"][torch.randperm(len(sample["tokens"]))]}
        return sample[torch.randperm(len(sample))]


def ten_samples(loop):
    _change_dataset(loop, lambda dataset: torch.utils.data.Subset(dataset, range(10)))


def no_spare_samples(loop):
    _change_dataset(loop, lambda dataset: torch.utils.data.Subset(dataset, range(24)))


def ten_augmented_samples(loop):
    name = "bridge.data.samplers" if _is_bridge(loop) else "training.datasets.data_samplers"
    seeded = importlib.import_module(f"megatron.{name}").RandomSeedDataset
    _change_dataset(loop, lambda dataset: seeded(_Augmented(dataset, range(10)), 1))


def _change_dataset(loop, change):
    module = importlib.import_module("megatron.bridge.data.loaders") if _is_bridge(loop) else loop
    build = module.build_train_valid_test_datasets

    def changed(*args, **kwargs):
        train, *others = build(*args, **kwargs)
        return change(train), *others

    module.build_train_valid_test_datasets = changed


def _is_bridge(loop):
    return "bridge" in loop.__name__
