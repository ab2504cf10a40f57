"""Plain PyTorch: run it twice with one folder, and the second run resumes after step 4.

Under `torchrun` it shards the model with FSDP2, on the CPU.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from megatron_ckpt_fix.pytorch import load, save


def train(folder: str) -> None:
    rank = int(os.environ.get("RANK", 0))
    model = torch.nn.Sequential(torch.nn.Linear(3, 9), torch.nn.Dropout(), torch.nn.Linear(9, 1))
    if dist.is_initialized():
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)

    done = load(folder, model, optimizer, scheduler).extra["step"] if os.path.exists(folder) else 0
    for step in range(done + 1, 9):
        loss = model(torch.rand(8, 3)).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: loss {loss.item()!r}")
        if step == 4:
            save(folder, model, optimizer, scheduler, extra={"step": step})


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} FOLDER")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    train(sys.argv[1])
    if dist.is_initialized():
        dist.destroy_process_group()
