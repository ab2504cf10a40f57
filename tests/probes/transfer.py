"""Saves checkpoints, or resumes them under another layout or release and compares the state."""

import dataclasses
import functools
import sys
from pathlib import Path

import torch
from serving import serve

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed
from megatron_ckpt_fix.selftest.scenarios import FULLY, Scenario


def dump(job, folder, format=FULLY):
    """In a format whose tensors do not depend on the layout."""
    from megatron_ckpt_fix.selftest import saving

    job.scenario = dataclasses.replace(job.scenario, format=format)
    saving.save(job, folder)


def save(scenario, folder):
    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, seed=1)
    for step in (1, 2):
        job.train_step(step)
    saving.save(job, folder / "saved")
    dump(job, folder / "expected")


def load(scenario, folder, into):
    from megatron.core.dist_checkpointing import load_common_state_dict

    from megatron_ckpt_fix.selftest import saving
    from megatron_ckpt_fix.selftest.job import Job

    job = Job(scenario, seed=2)
    saving.load(job, folder / "saved", random=False)
    # An earlier release may have dumped in an older format.
    metadata = load_common_state_dict(str(folder / "expected"))["content_metadata"]
    dump(job, folder / into, metadata["distrib_optim_sharding_type"])


def differences(first, second):
    from megatron.core import dist_checkpointing

    def read(folder):
        groups = dist_checkpointing.load_common_state_dict(str(folder))["optimizer"]["optimizer"]
        settings = sorted((g["step"], g["lr"], g["weight_decay"]) for g in groups["param_groups"])
        everything = dist_checkpointing.load_plain_tensors(str(folder))
        tensors = {key: value for key, value in everything.items() if torch.is_tensor(value)}
        return tensors | {"groups": torch.tensor(settings, dtype=torch.float64)}

    a, b = read(first), read(second)
    assert any("exp_avg_sq" in key for key in a)
    return sorted(
        k for k in a.keys() | b.keys() if k not in a or k not in b or not a[k].equal(b[k])
    )


def run(job):
    label, action, name, options, disable = job
    scenario, folder = Scenario(name, "fused", **options), root / name
    folder.mkdir(exist_ok=True)
    try:
        if action == "save":
            launcher.run(functools.partial(save, scenario, folder), scenario.ranks, disable, name)
            return "saved"
        launcher.run(
            functools.partial(load, scenario, folder, label), scenario.ranks, disable, name
        )
        compare = functools.partial(differences, folder / "expected", folder / label)
        return launcher.run(compare, 1, "", name)[0]
    except RankFailed as error:
        return str(error)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    machine.prepare("fused", False)
    launcher = Launcher("fused", False, root, fork=True)
    serve(run)
