"""`MEGATRON_CKPT_FIX_RECOVER`: a loop's load goes on from the newest whole ancestor.

The order of its steps is in docs/recovery.md of megatron-ckpt-fix.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .. import kinds, log
from ..collectives import all_gather_nonempty, broadcast_from_rank_0
from ..disk.journal import finish_interrupted_save, read_journal
from ..disk.presence import none_ever_finished
from ..disk.rollback import can_roll_back, roll_back
from ..disk.run_folder import RunFolder, Tip
from ..disk.saves import Save
from ..errors import CheckpointFixError, is_proven_damage
from ..paths import TRACKER
from ..settings import RECOVER
from ..wording import counted
from .attempt import Attempt
from .open_run import open_run
from .wholeness import Outline, all_gather_damage, look_at, model_keys

_Result = TypeVar("_Result")


class Recovery:
    """Every rank makes one, and all take the same steps. Only rank 0 searches and renames."""

    def __init__(self, homes: list[Path], local_iteration: int) -> None:
        self._root, self._local_iteration = homes[0], local_iteration
        self._attempt = Attempt(homes)
        self._run: RunFolder  # On rank 0.
        self._tip: Tip | None = None
        self._needs_optimizer = self._has_recovered = False
        self._local_damage = ""

    def load(self, load: Callable[[], _Result]) -> _Result:
        self._prepare()
        while True:
            try:
                with self._attempt.under_way():
                    return load()
            except BaseException as error:  # torch's CheckpointException is not an Exception.
                if not (self._attempt.has_failed and self._has_other_way(error)):
                    raise

    def _prepare(self) -> None:
        """Recovers from what shows before any tensor is loaded."""
        self._tip, outline = broadcast_from_rank_0(self._look_at_tip)
        if not (tip := self._tip):
            return
        self._choose(tip.save)  # So that the loop loads the very one that was looked at.
        if self._takes_local(tip.save) and not tip.problem:
            return
        self._needs_optimizer = bool(outline and outline.has_optimizer)
        damage = outline.damage if outline else ""
        if outline and not (damage or tip.problem or outline.is_checked_by_load):
            # Whatever else goes wrong here is for the load to meet, as it does without us.
            with contextlib.suppress(CheckpointFixError, OSError):
                damage = all_gather_damage(tip.save)
        if damage or tip.problem:
            self._recover(tip, damage)
        elif self._local_damage:
            self._warn([], tip.save, "")

    def _look_at_tip(self) -> tuple[Tip | None, Outline | None]:
        try:
            run = self._run = open_run(self._root)
        except (CheckpointFixError, OSError):  # A load need not list the folder.
            if (self._root / TRACKER).exists():
                return None, None
            raise
        if not (run.named or run.garbled) and none_ever_finished(run.saves):
            return None, None
        tip = run.tip()
        if not tip:
            raise self._nothing_left(list(run.garbled.values()))
        if _has_just_been_finished(tip.save):  # Only now is its record in place.
            return self._look_at_tip()
        try:
            outline = look_at(tip.save)
        except (CheckpointFixError, OSError):  # The load raises it too, if it matters.
            return tip, None
        has_optimizer = outline.has_optimizer or run.record_of(tip.save).has_optimizer
        return tip, outline._replace(has_optimizer=has_optimizer)

    def _has_other_way(self, error: BaseException) -> bool:
        """After a load that has failed on every rank."""
        attempt = self._attempt
        if attempt.has_failed_locally:  # It had changed nothing yet.
            proofs = all_gather_nonempty(str(error) if is_proven_damage(error) else "")
            if not proofs or not self._tip or attempt.skips_local:
                return False
            self._local_damage, attempt.skips_local = proofs[0].partition(". ")[0], True
            self._has_recovered = False
            self._prepare()
            return True
        if self._has_recovered or not self._tip:  # What was chosen has been verified.
            return False
        try:
            damage = all_gather_damage(self._tip.save)
        except (CheckpointFixError, OSError):  # No proof, so the load's own error stands.
            return False
        if damage:
            self._recover(self._tip, damage, is_partly_loaded=True)
        return bool(damage)

    def _recover(self, tip: Tip, damage: str, is_partly_loaded: bool = False) -> None:
        damaged = {tip.save.folder: damage} if damage else {}
        target = self._newest_whole(tip, damaged)
        problems = [*filter(None, [tip.problem]), *damaged.values()]
        if not target:
            raise self._nothing_left(problems)
        is_known, is_covered = broadcast_from_rank_0(
            lambda: (
                self._run.is_known(target, tip.save),
                not is_partly_loaded or model_keys(tip.save) <= model_keys(target),
            )
        )
        log.raise_if_strict(self._wording(problems, target, is_known), kinds.STORAGE)
        outcome = broadcast_from_rank_0(lambda: self._roll_back(target, list(damaged)))
        if not is_covered:
            raise CheckpointFixError(
                f"{'; '.join(problems)}. {target.folder} lacks tensors that the failed load may "
                f"have changed, so this job cannot go on from it. {outcome}. Launch it again"
            )
        self._warn(problems, target, outcome, is_known)
        self._choose(target)
        self._has_recovered = True

    def _choose(self, save: Save) -> None:
        is_release = save.iteration is None  # Only a tracker can name that.
        self._attempt.chosen = None if is_release else save

    def _newest_whole(self, tip: Tip, damaged: dict[Path, str]) -> Save | None:
        """Adds those that it proves damaged on the way."""
        is_release = tip.save.iteration is None
        line = broadcast_from_rank_0(lambda: [] if is_release else self._run.line_of(tip.save))
        if tip.save.folder not in (*damaged, *(save.folder for save in line)):
            line.insert(0, tip.save)
        for save in (each for each in line if each.folder not in damaged):
            outline = broadcast_from_rank_0(functools.partial(look_at, save))
            if self._needs_optimizer and outline.has_optimizer is False:
                continue  # No resume from it would be exact.
            if not (damage := outline.damage or all_gather_damage(save)):
                return save
            damaged[save.folder] = damage
        return None

    def _roll_back(self, target: Save, damaged: list[Path]) -> str:
        run, now = self._run, open_run(self._root)
        if (now.named, now.garbled) != (run.named, run.garbled):
            raise CheckpointFixError(
                f"{self._root} has changed during the recovery, so nothing was renamed. Is "
                "another job still saving there?"
            )
        if not can_roll_back(run):
            return f"{self._root} is read-only, so nothing in it was changed"
        renamed = roll_back(run, target, damaged)
        moves = (f"{old.name} was renamed {new.name}" for old, new in renamed.items())
        return ", and ".join(["The trackers were rewritten", *moves])

    def _takes_local(self, save: Save) -> bool:
        return not self._attempt.skips_local and self._local_iteration >= (save.iteration or 0)

    def _warn(self, problems: list[str], target: Save, outcome: str, is_known: bool = True) -> None:
        text = self._wording(problems, target, is_known)
        log.warn(f"{text}. {outcome}" if outcome else text, kinds.STORAGE)

    def _wording(self, problems: list[str], target: Save, is_known: bool) -> str:
        reached = max((self._tip and self._tip.save.iteration) or 0, self._local_iteration)
        place, iteration = str(target.folder), target.iteration or 0
        if self._takes_local(target):
            place, iteration = "its local checkpoint", self._local_iteration
        lost = reached - iteration
        text = (
            f"{'; '.join(filter(None, [self._local_damage, *problems]))}. The job resumes from "
            f"{place} at iteration {iteration}, and loses {counted(lost, 'step')}"
        )
        unknown = ". The ancestry is unknown, so that checkpoint was chosen by its number"
        return text if is_known else text + unknown

    def _nothing_left(self, problems: list[str]) -> CheckpointFixError:
        return CheckpointFixError(
            f"{'; '.join(problems)}. {RECOVER} found no whole checkpoint of this run in "
            f"{self._root}, and has changed nothing. Restore one from a backup, or see what is "
            f"there with `megatron-ckpt-fix list {self._root}`"
        )


def _has_just_been_finished(save: Save) -> bool:
    with contextlib.suppress(CheckpointFixError, OSError):  # `look_at` meets that again.
        if read_journal(save.folder):
            finish_interrupted_save(save.folder)
            return not read_journal(save.folder)
    return False
