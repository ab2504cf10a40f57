"""A small job without Megatron, with what trips checkpoints up: uneven shards, a tied weight,
each rank's own batch statistics, and three random streams.
"""

import os
import random
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from .. import pytorch
from ..pytorch._rank_state import random_state, set_random_state
from ..runtime import collectives, settings
from .scenarios import STEPS, Scenario

_VOCABULARY = 11
_OVERFLOW_AT = 4  # The step whose update a loss scaler must skip.


class Model(nn.Module):
    def __init__(self, vocabulary: int = _VOCABULARY, has_spare: bool = False) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 3)
        self.block = nn.Sequential(
            nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3)
        )
        self.spare = nn.Linear(3, 1) if has_spare else None  # It never gets a gradient.
        self.head = nn.Linear(3, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.block(self.embedding(tokens) + noise))
        return nn.functional.cross_entropy(logits, tokens)


class Batches:
    def __init__(self) -> None:
        self._position = 100 * collectives.rank()

    def take(self) -> tuple[torch.Tensor, torch.Tensor]:
        self._position += 1
        tokens = [(self._position * n + random.randrange(2)) % _VOCABULARY for n in range(8)]
        return torch.tensor(tokens), torch.tensor(numpy.random.rand(8, 3), dtype=torch.float32)

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._position = state["position"]


class Job:
    def __init__(
        self, scenario: Scenario, seed: int, resuming: bool = False, model: nn.Module | None = None
    ) -> None:
        self.scenario = scenario
        self._device = "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"
        torch.manual_seed(seed)
        model = model or Model(has_spare=scenario.special == "unused")
        self.model = _wrapped(model.to(self._device), scenario, self._device)
        named = list(self.model.named_parameters())
        matrices = [p for name, p in named if scenario.muon and "block" in name and p.ndim == 2]
        others = [p for _, p in named if not any(p is matrix for matrix in matrices)]
        self.optimizers: list[Any] = [torch.optim.AdamW(others, lr=0.01)]
        if matrices:
            self.optimizers.append(torch.optim.Muon(matrices, lr=0.02))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR
        self.schedulers = [schedule(optimizer, 2 * STEPS) for optimizer in self.optimizers]
        is_scaled = scenario.precision == "fp16"
        self.scaler = torch.amp.GradScaler(self._device, growth_interval=3, enabled=is_scaled)
        self.batches = Batches()
        for set_seed in (torch.manual_seed, random.seed, numpy.random.seed):
            set_seed(seed + 1 + collectives.rank())

    @property
    def parts(self) -> dict[str, Any]:
        return {
            "model": self.model,
            "optimizer": self.optimizers,
            "scheduler": self.schedulers,
            "scaler": self.scaler,
            "data": self.batches,
        }

    def train_step(self, step: int) -> None:
        self.model.zero_grad()
        loss = self.model(*(each.to(self._device) for each in self.batches.take()))
        overflows = self.scaler.is_enabled() and step == _OVERFLOW_AT
        self.scaler.scale(loss * (1e38 if overflows else 1)).backward()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        for scheduler in self.schedulers:
            scheduler.step()


def save(job: Job, folder: Path) -> None:
    if not _is_stock():
        return pytorch.save(folder, **job.parts, layout=job.scenario.format)
    model, optimizer = get_state_dict(job.model, job.optimizers)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)  # type: ignore[attr-defined]
    own = [each.state_dict() for each in _small_parts(job)]
    torch.save([own, random_state()], folder / f"rank{collectives.rank()}.pt")


def load(job: Job, folder: Path) -> None:
    """Stock is torch's own recipe, with a file for each rank that holds all the rest."""
    if not _is_stock():
        pytorch.load(folder, **job.parts)
        return
    model, optimizer = get_state_dict(job.model, job.optimizers)
    state: dict[str, Any] = {"model": model, "optimizer": optimizer}
    dcp.load(state, checkpoint_id=folder)  # type: ignore[attr-defined]
    set_state_dict(
        job.model,
        job.optimizers,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
    )
    own, streams = torch.load(folder / f"rank{collectives.rank()}.pt", weights_only=True)
    for part, saved in zip(_small_parts(job), own, strict=True):
        part.load_state_dict(saved)
    set_random_state(streams)


def _is_stock() -> bool:
    return os.environ.get(settings.DISABLE) == "all"


def _small_parts(job: Job) -> list[Any]:
    return [*job.schedulers, job.scaler, job.batches]


def _wrapped(model: Any, scenario: Scenario, device: str) -> nn.Module:
    if scenario.wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    if scenario.wrapper == "fsdp2":
        mesh = init_device_mesh(device, (collectives.size(),))
        for module in (model.block, model):
            fully_shard(module, mesh=mesh)
    return model  # type: ignore[no-any-return]
