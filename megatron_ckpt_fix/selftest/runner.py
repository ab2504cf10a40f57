"""Hands trials to worker processes, since Megatron picks its Adam class once, on import."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..runtime import settings
from ..runtime.errors import CheckpointFixError
from .request import Request, Result, Trial
from .scenarios import Adam

ENVIRONMENT = {
    settings.DISABLE: "all",  # Each rank applies its own variant.
    settings.TRACE: "",  # And keeps its own trace.
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "OTEL_SDK_DISABLED": "true",
}


def count_gpus() -> int:
    if not (Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()):
        return 0  # Spares an import of torch.
    import torch

    return torch.cuda.device_count()


def run_trials(
    trials: Sequence[Trial],
    folder: Path,
    gpus: int,
    on_result: Callable[[Result], object] = lambda result: None,
    may_fork: bool = True,
    timeout: float = 120,
) -> list[Result]:
    """Results in the order of `trials`. A trial with more ranks than GPUs runs on the CPU."""
    shares: dict[tuple[Adam, bool], list[Trial]] = {}
    for trial in trials:
        shares.setdefault((trial.scenario.adam, trial.scenario.ranks <= gpus), []).append(trial)
    requests = [
        Request(*key, share, folder.resolve(), may_fork, timeout)
        for key, whole in shares.items()
        for share in _split(whole)
    ]
    workers: list[_Worker] = []
    with ThreadPoolExecutor(max(len(requests), 1)) as pool:
        try:
            workers.extend(_Worker(request) for request in requests)
            batches = list(pool.map(lambda worker: worker.collect(on_result), workers))
        finally:
            for worker in workers:
                worker.stop()
    by_scenario = {result.scenario: result for batch in batches for result in batch}
    return [by_scenario[trial.scenario] for trial in trials]


def _split(trials: list[Trial]) -> list[list[Trial]]:
    """A second worker costs an import of Megatron, which pays off for a long list."""
    return [trials[::2], trials[1::2]] if len(trials) > 16 else [trials]


class _Worker:
    def __init__(self, request: Request) -> None:
        self._expected = len(request.trials)
        home = Path(tempfile.mkdtemp(prefix="worker-", dir=request.folder))
        (home / "request").write_bytes(pickle.dumps(request))
        self._log = home / "log"
        hidden = {} if request.on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
        hidden[settings.REPORT] = hidden[settings.ALLOW_MISSING] = ""  # They are for real jobs.
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.worker", str(home / "request")],
                env=os.environ | ENVIRONMENT | hidden,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def collect(self, on_result: Callable[[Result], object]) -> list[Result]:
        assert self._process.stdout
        results = []
        with self._process.stdout as stream:
            for _ in range(self._expected):
                try:
                    results.append(pickle.load(stream))
                except (EOFError, pickle.UnpicklingError):
                    raise CheckpointFixError(self._last_words()) from None
                on_result(results[-1])
        return results

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _last_words(self) -> str:
        status = self._process.wait()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        return (
            f"the selftest cannot run its job here: {lines[-1] if lines else f'status {status}'}. "
            "Add --keep DIR for the full logs"
        )
