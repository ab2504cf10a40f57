"""The tests of `check` that need only the index, the small objects and the folder's names."""

import dataclasses

from ...runtime.disk.layout_map import ShardMap
from ...runtime.paths import COMMON, SIDECAR
from ...runtime.wording import some_of
from ..reader import keys, verl
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, is_number
from ..reader.files import absent_loop_files, leftovers
from ..reader.locate import Location, iteration_in
from ..reader.rank_zero import RankZero
from ..reader.saved_maps import usable_maps
from ..workers import Team
from .findings import Report

_OVERFLOWS_AT_START = 32  # A loss scale that starts at 2**32 halves at each skipped update.


def check_folder(checkpoint: Checkpoint, report: Report) -> None:
    if partial := [key for key, tensor in checkpoint.tensors.items() if not tensor.is_complete]:
        report.add("incomplete-tensor", "These tensors lack some of their shards", partial)
    unused = leftovers(checkpoint)
    if COMMON in unused:
        unused.remove(COMMON)
        report.add("leftover-common-state", f"{checkpoint.folder / COMMON} is not from this save")
    if unused:
        report.notes.append(
            f"These are leftovers of other saves, and no load reads them: {some_of(unused)}."
        )
    if checkpoint.stored.lacks_sidecar:
        report.notes.append(f"{SIDECAR} is missing, so a file from another save is not noticed.")


def check_maps(checkpoint: Checkpoint, team: Team, report: Report) -> list[ShardMap]:
    """Gives them, if they can be used."""
    saved = team.on_every_rank(lambda: usable_maps(checkpoint))
    if saved.is_damaged:
        report.add("map-unusable", saved.flaw)
    elif saved.flaw:
        report.notes.append(f"Its maps were not checked: {saved.flaw}.")
    return saved.maps


def check_facts(checkpoint: Checkpoint, location: Location, facts: Facts, report: Report) -> None:
    report.iteration = facts.iteration
    if (named := iteration_in(location.name)) not in (None, facts.iteration):
        report.notes.append(
            f"The folder's name says {named}, but it holds iteration {facts.iteration}."
        )
    for path in absent_loop_files(location) if facts.is_from_bridge else ():
        report.add("damaged", f"{path} is missing")
    _check_optimizer_is_whole(checkpoint, facts, report)
    if checkpoint.format == "torch_dist":  # In torch, a parameter without a gradient falls behind.
        rank_zero = RankZero(checkpoint, facts)
        _report_flaws(rank_zero, bool(checkpoint.stored.sidecar), report)
        _check_steps(dataclasses.replace(facts, steps=rank_zero.steps), report)


def _report_flaws(rank_zero: RankZero, has_fixes: bool, report: Report) -> None:
    for flaw in rank_zero.flaws:
        if flaw.kind == "stages-differ" and has_fixes:  # No save could do better.
            report.notes.append(f"{flaw.problem}, so a load needs the fixes, which the save had.")
        else:
            report.add(flaw.kind, flaw.problem)
    if note := rank_zero.note_on_experts:
        report.notes.append(note)


def _check_optimizer_is_whole(checkpoint: Checkpoint, facts: Facts, report: Report) -> None:
    if any(map(keys.is_gathered_state, checkpoint.objects)):
        return
    states = {keys.role_of(key).state for key in checkpoint.tensors} - {""}
    is_adam = any({"betas", "eps"} <= group.keys() for group in facts.groups)
    if facts.format and not states:
        report.add(
            "optimizer-state-missing",
            f"The optimizer's format is {facts.format}, but no optimizer tensor is stored",
        )
    elif is_adam and any(facts.steps) and (missing := {"exp_avg", "exp_avg_sq"} - states):
        report.add(
            "optimizer-state-missing", "Adam has made updates, but the checkpoint lacks", missing
        )
    elif not (states or facts.groups):
        option = "--no-load-optim" if checkpoint.format == "torch_dist" else "weights_only=True"
        advice = "" if checkpoint.folder.name == verl.PART else f", so a load needs {option}"
        report.notes.append(f"It holds no optimizer state{advice}.")


def _check_steps(facts: Facts, report: Report) -> None:
    shown = ", ".join(f"{step:,.0f}" for step in facts.steps[:8])
    if len(facts.steps) > 1:
        report.add(
            "steps-disagree",
            f"The optimizer's parameter groups have different step counts: {shown}",
        )
    if facts.iteration is None:
        return
    # Skipped updates leave the step behind.
    lowest = 0.9 * facts.iteration - 1 - _OVERFLOWS_AT_START * facts.scales_loss
    if all(lowest <= step <= facts.iteration + 1 for step in facts.steps):
        return
    problem = f"The optimizer's step is {shown} at iteration {facts.iteration:,}"
    if reason := _why_steps_may_differ(facts):
        report.notes.append(f"{problem}. That is no finding, since {reason}.")
    else:
        report.add("step-far-from-iteration", problem)


def _why_steps_may_differ(facts: Facts) -> str:
    """Evidence that the iteration does not count the updates, as in reinforcement learning."""
    batch = facts.settings.get("global_batch_size")
    increment = batch if is_number(batch) else 1
    if all(step and step * increment == facts.scheduler_steps for step in facts.steps):
        return "the scheduler has counted as many updates"
    # NeMo-RL never advances Bridge's step. slime gives its rollout's number, and counts no samples.
    if facts.iteration == 0 or facts.consumed_samples == 0:
        return "the job has a loop of its own, whose iteration need not count updates"
    return ""
