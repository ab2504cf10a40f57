"""Optimizer and scheduler state that lacks something which Megatron's loaders take for granted."""

import dataclasses
import logging
import os
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from expectations import at_least
from support import in_job

from megatron_ckpt_fix.selftest.scenarios import FULLY, LEGACY, Scenario

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.full("tests/loops stands in")]
SPREAD = Scenario("spread", "fused", LEGACY)
PLAIN = dataclasses.replace(SPREAD, distributed=False)
OWN_RATE = dataclasses.replace(SPREAD, decoupled_lr=True)
GROUP_KEYS = "lr_mult", "wd_mult", "is_expert_parallel", "is_decoupled_lr", "max_lr", "betas"


def new_job(scenario, seed):
    from megatron.core import parallel_state

    from megatron_ckpt_fix.selftest.job import Job

    parallel_state.destroy_model_parallel()
    return Job(scenario, seed)


def trained(job, steps):
    from digests import fingerprint

    states = [fingerprint(job.gpt, job.optimizer, job.train_step(step)) for step in steps]
    return [{k: v for k, v in state.items() if k != "group settings"} for state in states]


def save_after_two_steps(scenario, prepare=lambda job: None, name=None):
    from megatron_ckpt_fix.selftest import saving

    names = [name or tempfile.mkdtemp(dir=os.environ["SCRATCH"])]
    dist.broadcast_object_list(names)
    job, folder = new_job(scenario, 1), Path(os.environ["SCRATCH"], names[0])
    prepare(job)
    trained(job, (1, 2))
    saving.save(job, folder)
    return folder, trained(job, (3, 4))


def resume(scenario, folder, straight, change=lambda state: None, prepare=lambda job: None):
    """From a copy of the checkpoint, which `change` makes into what another program has saved."""
    from megatron_ckpt_fix.selftest import saving

    file, job, lines = folder / f"rank{dist.get_rank()}.pt", new_job(scenario, 2), []
    original, state = file.read_bytes(), torch.load(file)
    change(state)
    torch.save(state, file)
    prepare(job)
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron_ckpt_fix").addHandler(handler)
    try:
        saving.load(job, folder)
        result, kinds = "exact" if trained(job, (3, 4)) == straight else "drift", []
    except Exception as error:
        result, kinds = str(error), [kind.__name__ for kind in type(error).__mro__]
    file.write_bytes(original)
    return {"result": result, "kinds": kinds, "warnings": list(lines)}


def groups_in(state):
    return state["optimizer"]["optimizer"]["param_groups"]


def without(key):
    return lambda state: [group.pop(key) for group in groups_in(state)]


def groups_that_lack_a_key():
    def drop_own_multiplier(job):  # As ms-swift did.
        for group in job.optimizer.param_groups:
            del group["lr_mult"]

    def mark_as_old_releases_do(state):
        for group in groups_in(state):
            group["is_decoupled_lr"] = group["max_lr"] < 1e-2

    found = {}
    for name, scenario in ("spread", SPREAD), ("plain", PLAIN):
        saved = save_after_two_steps(scenario)
        found |= {f"{name} {key}": resume(scenario, *saved, without(key)) for key in GROUP_KEYS}
    saved = save_after_two_steps(SPREAD, drop_own_multiplier)
    found["in neither"] = resume(SPREAD, *saved, prepare=drop_own_multiplier)
    found["old mark"] = resume(OWN_RATE, *save_after_two_steps(OWN_RATE), mark_as_old_releases_do)
    return found


def absent_state():
    def like(scenario, **changes):
        return dataclasses.replace(scenario, **changes)

    spread, plain = save_after_two_steps(SPREAD), save_after_two_steps(PLAIN)
    scaled = like(PLAIN, precision="fp16")
    with_scale = save_after_two_steps(scaled)
    return {
        "'state'": resume(PLAIN, *spread),
        "'param_groups'": resume(like(PLAIN, precision="fp32"), *plain, _as_fp32_without_groups),
        "no optimizer state": resume(SPREAD, *spread, lambda s: s.update(optimizer=None)),
        "dtypes": resume(like(SPREAD, precision="fp16"), *spread),
        "master weights": resume(
            PLAIN, *plain, lambda s: s["optimizer"].pop("fp32_from_fp16_params")
        ),
        "parameter group": resume(SPREAD, *spread, lambda s: groups_in(s).pop()),
        "another kind of optimizer": resume(like(PLAIN, sgd=True), *plain),
        "'scale'": resume(scaled, *with_scale, lambda s: s["optimizer"].update(grad_scaler={})),
        "'num_steps'": resume(SPREAD, *spread, lambda s: s["scheduler"].pop("num_steps")),
        "new scale": resume(scaled, *with_scale, lambda s: s["optimizer"].pop("grad_scaler")),
    }


def _as_fp32_without_groups(state):
    state["optimizer"] = {"state": state["optimizer"]["optimizer"]["state"]}


def sharded_load_in_another_precision():
    from megatron_ckpt_fix.selftest import saving

    sharded = dataclasses.replace(PLAIN, format=FULLY)
    folder, _ = save_after_two_steps(sharded)
    saving.load(new_job(dataclasses.replace(sharded, precision="fp32"), 2), folder)


def another_precision_on_two_ranks():
    if os.environ["MEGATRON_CKPT_FIX_DISABLE"]:
        return None  # On stock, the second rank would wait for the first one's scatter.
    two, results = dataclasses.replace(SPREAD, dp=2), [None, None]
    saved = save_after_two_steps(two)
    dist.all_gather_object(results, resume(dataclasses.replace(two, precision="fp16"), *saved))
    return results


def save_for_another_adam():
    save_after_two_steps(PLAIN, name="for-another-adam")


def steps_with_another_adam():
    from megatron_ckpt_fix.runtime.optimizer_view import parts_of, slots_of
    from megatron_ckpt_fix.selftest import saving

    job = new_job(PLAIN, 2)
    saving.load(job, Path(os.environ["SCRATCH"], "for-another-adam"))
    job.train_step(3)
    return sorted({slot.step for part in parts_of(job.optimizer) for slot in slots_of(part)})


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with in_job(__name__, SCRATCH=str(tmp_path_factory.mktemp("folders"))) as jobs:
        yield jobs


def test_a_group_that_lacks_a_key_resumes_exactly(seen, release):
    stock, fixed = seen["groups_that_lack_a_key"]
    assert fixed == {case: {"result": "exact", "kinds": [], "warnings": []} for case in fixed}
    failing = {case for case, found in stock.items() if found["result"] != "exact"}
    assert failing >= {"spread betas", "plain betas", "plain lr_mult", "plain wd_mult"}
    assert ("old mark" in failing) == at_least(release, "0.16.1")
    if at_least(release, "0.14.0") and not at_least(release, "0.19.2"):
        assert "Key lr_mult (or pre_lr_mult) not found" in stock["in neither"]["result"]


def test_absent_state_is_named(seen):
    stock, fixed = seen["absent_state"]
    for words in fixed.keys() - {"new scale"}:
        before, now = stock[words], fixed[words]
        assert before["kinds"] and "--no-load-optim" not in before["result"], (words, before)
        assert words in now["result"] and "--no-load-optim" in now["result"], (words, now)
        assert {"CheckpointFixError", *before["kinds"]} <= set(now["kinds"]), words


def test_groups_of_which_nothing_was_saved_are_not_completed(seen):
    stock, fixed = seen["sharded_load_in_another_precision"]
    assert stock.startswith(("KeyError", "ValueError"))
    assert "lacks 'param_groups'. Resume with the precision" in fixed


def test_a_loss_scale_that_was_not_saved_gets_a_warning(seen):
    stock, fixed = (each["new scale"] for each in seen["absent_state"])
    assert (stock["result"], fixed["result"], stock["warnings"]) == ("drift", "drift", [])
    assert ["lacks 'grad_scaler'" in line for line in fixed["warnings"]] == [True]


def test_a_rank_that_reads_no_file_gets_the_error_too(tmp_path):
    with in_job(__name__, ranks=2, SCRATCH=str(tmp_path)) as jobs:
        for rank in jobs["another_precision_on_two_ranks"][1]:
            assert "lacks buffer 0 with dtypes" in rank["result"] and "KeyError" in rank["kinds"]


@pytest.mark.parametrize(("saver", "loader"), [("native", "fused"), ("fused", "native")])
def test_another_adam_goes_on_from_the_same_step(saver, loader, tmp_path):
    with in_job(__name__, saver, SCRATCH=str(tmp_path)) as jobs:
        assert jobs["save_for_another_adam"][1] is None
    with in_job(__name__, loader, SCRATCH=str(tmp_path)) as jobs:
        stock, fixed = jobs["steps_with_another_adam"]
    assert "KeyError" in stock and fixed == [3]
