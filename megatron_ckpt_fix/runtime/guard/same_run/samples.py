"""Fingerprints a dataset's samples by their content."""

import dataclasses
import hashlib
import os
import random
from typing import Any

import numpy
import torch

from ...trees import leaves
from .isolation import Unreadable

Fingerprint = dict[str, str]  # By the sample's keys, since releases add and drop some.

SEEDED = "RandomSeedDataset"

_GPT = ("gpt_dataset.GPTDataset", "gpt_dataset.MockGPTDataset")
_BLEND = "blended_dataset.BlendedDataset"
_MOST_KEYS = 12


def is_pure(dataset: Any) -> bool:
    """Whether `fingerprint` is known to change nothing, so that it needs no process of its own."""
    if _class_in_core(dataset) == _BLEND:
        return dataset.dataset_index is not None and all(map(is_pure, dataset.datasets))
    return _class_in_core(dataset) in _GPT or type(dataset) in (torch.Tensor, numpy.ndarray, list)


def repeatable_fingerprints(dataset: Any, indices: list[int], epoch: int = 0) -> list[Fingerprint]:
    """For any dataset. It seeds the process's generators, as a seeded dataset does in `epoch`."""
    is_seeded = type(dataset).__name__ == SEEDED
    readings: list[list[Fingerprint]] = []
    for attempt in range(2):
        readings.append([])
        for index in indices:
            # The wrapper's own seed is that of the epoch that the loader has fetched ahead into.
            seed = (index + (dataset.base_seed + epoch if is_seeded else attempt)) % 2**32
            random.seed(seed)
            numpy.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            readings[-1].append(fingerprint(dataset.dataset if is_seeded else dataset, index))
    if readings[0] != readings[1]:
        raise Unreadable("its samples vary from one reading to the next")
    return readings[0]


def fingerprint(dataset: Any, index: int) -> Fingerprint:
    sample = _sample(dataset, index)
    if dataclasses.is_dataclass(sample):
        sample = vars(sample)
    parts = dict(sample.items()) if hasattr(sample, "items") else {"": sample}
    digests = {str(key)[:40]: digest for key, part in parts.items() if (digest := _digest(part))}
    if not digests:
        raise Unreadable("its samples hold neither numbers nor text")
    return dict(sorted(digests.items())[:_MOST_KEYS])


def _sample(dataset: Any, index: int) -> Any:
    if _class_in_core(dataset) == _BLEND:
        if dataset.dataset_index is None:  # It is mapped at the first use.
            dataset[index]
        part = dataset.datasets[dataset.dataset_index[index]]
        return _sample(part, int(dataset.dataset_sample_index[index]))
    if _class_in_core(dataset) in _GPT:
        # The tokens alone: `__getitem__` also builds and caches masks, of the length squared.
        return dataset._query_document_sample_shuffle_indices(index)[0]
    return dataset[index]


def _class_in_core(dataset: Any) -> str:
    kind = type(dataset)
    return f"{kind.__module__}.{kind.__name__}".removeprefix("megatron.core.datasets.")


def _digest(part: Any) -> str:
    contents = [content for _, leaf in leaves(part) if (content := _content(leaf))]
    return hashlib.blake2b(b"\0".join(contents), digest_size=6).hexdigest() if contents else ""


def _content(leaf: Any) -> bytes:
    """Nothing for a path, or for an object that may differ from one process to the next."""
    if isinstance(leaf, torch.Tensor):
        leaf = leaf.detach().cpu()
        leaf = (leaf.float() if leaf.is_floating_point() else leaf).numpy()
    if isinstance(leaf, str):
        return b"" if os.path.isabs(leaf) or "://" in leaf[:12] else ascii(leaf).encode()
    if isinstance(leaf, bytes | int | float):
        return repr(leaf).encode()
    if hasattr(leaf, "__array_interface__") and not (array := numpy.asarray(leaf)).dtype.hasobject:
        return array.tobytes()
    return b""
