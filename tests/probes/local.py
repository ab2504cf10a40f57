"""Saves and loads a local checkpoint through nvidia-resiliency-ext, as the training loops do."""

import contextlib

from megatron.core.dist_checkpointing.tensor_aware_state_dict import MCoreTensorAwareStateDict
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue
from nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager import (
    LocalCheckpointManager,
)
from nvidia_resiliency_ext.checkpointing.local.replication.strategies import (
    CliqueReplicationStrategy,
)

ITERATION = 3


class Checkpoint:
    def __init__(self, folder, algo="fully_parallel", replicated=False):
        self.folder, self._algo = folder, algo
        self._strategy = (
            CliqueReplicationStrategy.from_replication_params(1, 2) if replicated else None
        )

    def file(self, rank):
        """That rank's own copy."""
        return self.folder / str(rank) / f"iter_{ITERATION:07}_{rank}_local.pt"

    def save(self, state, asynchronous=False):
        stored, _ = MCoreTensorAwareStateDict.from_state_dict(state, self._algo)
        if request := self._manager().save(stored, ITERATION, asynchronous):
            with contextlib.closing(AsyncCallsQueue(persistent=False)) as queue:
                queue.schedule_async_request(request)
                queue.maybe_finalize_async_calls(blocking=True)

    def load(self, template):
        """Twice, as in Megatron-LM, which first reads the saved arguments."""
        manager = self._manager()
        manager.find_latest()
        manager.load()[0].to_state_dict(None, self._algo)
        return manager.load()[0].to_state_dict(template, self._algo)

    def _manager(self):
        return LocalCheckpointManager(self.folder, repl_strategy=self._strategy)
