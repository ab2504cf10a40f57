"""A Ray actor trains with CPU offload and saves; a new actor resumes, as in an RL framework.

An import in this driver would not reach the actors, so Ray's setup hook turns the fixes on in
each. They train the selftest's job on its stand-in for a GPU. Exits with 1 if the resume differs.
"""

import argparse
import importlib
import importlib.util
import os
import secrets
import sys
import tempfile
import types
from pathlib import Path
from typing import Any
from unittest import mock

RUNTIME_ENV = {"worker_process_setup_hook": "megatron_ckpt_fix.apply"}
LOCAL_ONLY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps Ray on loopback.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Else Ray leaves one in the home folder.
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "OTEL_SDK_DISABLED": "true",
}


def selftest(module: str) -> Any:
    """Imports it under another name. Under its own, the import would do the hook's work."""
    spec: Any = importlib.util.find_spec("megatron_ckpt_fix")
    alias = sys.modules.setdefault("borrowed", types.ModuleType("borrowed"))
    alias.__path__ = list(spec.submodule_search_locations)
    return importlib.import_module(f"borrowed.selftest.{module}")


class Trainer:
    def __init__(self, meeting: Path, seed: int) -> None:
        import torch.distributed as dist

        selftest("machine").prepare("fused", on_gpu=False)
        dist.init_process_group("nccl", init_method=meeting.as_uri(), rank=0, world_size=1)
        scenario = selftest("scenarios").SCENARIOS["offload"]
        self.job = selftest("job").Job(scenario, seed)

    def train(self, step: int) -> Any:
        losses = self.job.train_step(step)
        tensors = {"loss": losses, "weights": self.job.gpt.parameters()}
        return {name: [tensor.tolist() for tensor in each] for name, each in tensors.items()}

    def save(self, folder: Path) -> None:
        selftest("saving").save(self.job, folder)

    def load(self, folder: Path) -> None:
        selftest("saving").load(self.job, folder)


def resume_is_exact(ray: Any, folder: Path) -> bool:
    first = ray.remote(Trainer).remote(folder / "first", seed=1)
    second = ray.remote(Trainer).remote(folder / "second", seed=2)
    ray.get([first.train.remote(step) for step in (1, 2, 3)])
    ray.get(first.save.remote(folder / "checkpoint"))
    ray.get(second.load.remote(folder / "checkpoint"))
    exact = True
    for step in (4, 5, 6):
        straight, resumed = ray.get([first.train.remote(step), second.train.remote(step)])
        differing = [name for name in straight if straight[name] != resumed[name]]
        print(f"step {step}:", f"differs in {', '.join(differing)}" if differing else "exact")
        exact &= not differing
    return exact


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-hook", action="store_true", help="see what stock Megatron does")
    options = parser.parse_args()
    os.environ.update(LOCAL_ONLY)  # Ray reads these on import.
    ray: Any = importlib.import_module("ray")

    with tempfile.TemporaryDirectory() as folder:
        # Even with the dashboard and reporting off, that process asks for cloud metadata.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                address="local",
                runtime_env=None if options.no_hook else RUNTIME_ENV,
                num_cpus=2,
                object_store_memory=2**27,
                include_dashboard=False,
                log_to_driver=False,
                _temp_dir=folder,
            )
        try:
            return 0 if resume_is_exact(ray, Path(folder)) else 1
        finally:
            ray.shutdown()


if __name__ == "__main__":
    sys.exit(main())
