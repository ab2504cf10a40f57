"""What the loops' `load_checkpoint` calls, to find its way to a checkpoint that can be loaded."""

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .. import kinds, settings
from ..collectives import rank
from ..disk import ancestry
from ..disk.presence import none_ever_finished
from ..disk.run_folder import BOTH_TRACKERS, TEXT_TRACKER
from ..disk.saves import folder_of, is_trackable, saves_in
from ..errors import CheckpointFixError, Damaged, typed_like
from ..log import log_warning
from ..paths import CONFIG, RUN_CONFIG, TRACKER, AnyPath, is_local
from . import attempt
from .last_good import naming_alternative, ways_on
from .open_run import non_persistent_folders, note_run, open_run, real
from .recovery import Recovery


def this_call() -> Callable[[], Any]:
    """Runs the calling function again with its arguments, and without any wrapper around it."""
    frame: Any = inspect.currentframe()
    frame = frame.f_back
    found = inspect.getargvalues(frame)
    count, values = frame.f_code.co_argcount, found.locals
    positional = [values[name] for name in found.args[:count]] + [
        *values.get(found.varargs or "", ())
    ]
    named = {name: values[name] for name in found.args[count:]} | values.get(
        found.keywords or "", {}
    )
    return functools.partial(
        types.FunctionType(frame.f_code, frame.f_globals), *positional, **named
    )


def recovery_for(
    load: AnyPath | None,
    options: Any,
    optimizer: object,
    finetune: bool,
    context: Any,
    reads_train_state: bool,
    non_persistent: Sequence[AnyPath] | None = None,
) -> Recovery | None:
    """None unless the user wants one, and the loop is to resume from wherever its trackers lead."""
    if attempt.current() or not (load and is_local(load)):
        return None
    homes = _note(load, options, reads_train_state, non_persistent)
    if not homes or optimizer is None or not _may_recover(load, options):
        return None
    if not finetune:
        manager = (context or {}).get("local_checkpoint_manager")
        return Recovery(homes, manager.find_latest() if manager else -1)
    # Older weights would make it another job, so it is not recovered.
    if not _has_tracker(homes[0]) and not none_ever_finished(saves_in(homes[0])):
        raise CheckpointFixError(
            f"{load} holds iterations but no {TRACKER}, and {settings.RECOVER} does not choose "
            f"one for a job with `finetune`. Run `megatron-ckpt-fix rollback {load}`"
        )
    return None


def has_untracked_saves(options: Any) -> bool:
    """Megatron-Bridge loads only if it sees a tracker."""
    load = options.load
    homes = _note(load, options, True, None) if load and is_local(load) else []
    if not (homes and _may_recover(load, options)):
        return False
    if any(map(_has_tracker, homes)):  # Perhaps one that it cannot read.
        return True
    return not none_ever_finished([save for home in homes for save in saves_in(home)])


def reads_arguments_with_recovery(load: AnyPath | None, options: Any) -> bool:
    is_wanted = load and is_local(load) and not options.finetune and _may_recover(load, options)
    return bool(is_wanted and not attempt.current())


def read_arguments(read: Callable[[], Any], load: AnyPath, options: Any) -> Any:
    """Megatron-LM may take its arguments from the checkpoint, before the ranks can talk.

    So each takes those of the newest ancestor that it can read. The load recovers later.
    """
    homes = _note(load, options, True, None) or [real(load)]
    trial, failure = attempt.Attempt(homes), None
    with trial.under_way():
        if (homes[0] / TRACKER).exists():
            try:
                return read()
            except (Exception, SystemExit) as error:
                failure = error
        run = open_run(homes[0])
        for trial.chosen in run.line_of(tip.save) if (tip := run.tip()) else ():
            try:
                return read()
            except (Exception, SystemExit) as error:
                failure = failure or error
        trial.chosen = None
        if failure and (run.named or run.garbled or not none_ever_finished(run.saves)):
            raise failure
        return read()


def check_choice(
    load: AnyPath | None,
    found: tuple[int, bool, int, Any],
    options: Any,
    name_of: Callable[..., str],
    is_preview: bool,
    is_bridge: bool,
) -> None:
    """For what the loop has made of its trackers, which `as_recovered` describes.

    `name_of` is the loop's own, since a fork may name its folders otherwise.
    """
    iteration, release, non_persistent, other_home = found
    if getattr(options, "ckpt_step", None) or not (load and is_local(load)):
        return
    home = load
    if non_persistent != -1 and non_persistent >= iteration:
        if options.non_persistent_ckpt_type != "global" or not is_local(other_home):
            return
        home, iteration, release = other_home, non_persistent, False
    if iteration < 0:
        return
    whole_folder = {} if is_bridge else {"return_base_dir": True}
    folder = Path(name_of(str(real(home)), iteration, release, **whole_folder))
    if flaw := _absence(folder, is_bridge):
        error = Damaged(f"the tracker in {home} names {folder}, which {flaw}")
        with naming_alternative(folder.parent, folder, fix=None):
            raise typed_like(error, FileNotFoundError, NotImplementedError)
    has_two_homes = options.non_persistent_ckpt_type == "global"
    if has_two_homes and rank() == 0 and not (is_preview or attempt.current()):
        _warn_if_abandoned(folder)


def _absence(folder: Path, is_bridge: bool) -> str:
    """Only what the loop is certain to fail on, with an error that does not say how to go on."""
    if not os.path.lexists(folder):
        return "is gone" if os.access(folder.parent, os.X_OK) else ""
    with contextlib.suppress(OSError):  # The load meets that itself.
        if not os.path.exists(folder / CONFIG):
            return "" if os.listdir(folder) else "is empty"
        if is_bridge and not (
            (folder / RUN_CONFIG).exists() and (folder / RUN_CONFIG).stat().st_size
        ):
            record = ancestry.read(folder)
            return f"has lost its {RUN_CONFIG}" if record and RUN_CONFIG in record.files else ""
    return ""


def _warn_if_abandoned(folder: Path) -> None:
    with contextlib.suppress(CheckpointFixError, OSError):  # It only adds a warning.
        run = open_run(folder.parent)
        if (tip := run.tip()) and tip.save.folder != folder:
            log_warning(
                f"the job resumes from {folder}, but the run was last at {tip.save.folder}. "
                f"{ways_on(run)}",
                kinds.STATE,
            )


def _has_tracker(home: Path) -> bool:
    return any((home / name).exists() for name in BOTH_TRACKERS)


def _may_recover(load: AnyPath, options: Any) -> bool:
    if not settings.recovers():
        return False
    step = getattr(options, "ckpt_step", None)
    is_no_step = step is None or (step == 0 and not os.path.exists(folder_of(Path(load), 0)))
    is_one_checkpoint = is_trackable(real(load).name) and os.path.exists(Path(load, CONFIG))
    return is_no_step and not is_one_checkpoint


def _note(
    load: AnyPath, options: Any, reads_train_state: bool, non_persistent: Sequence[AnyPath] | None
) -> list[Path]:
    """The run's folders with trackers, or none if one of them is not on a file system."""
    others: Sequence[AnyPath] = non_persistent_folders(load, options)
    others = non_persistent if others and non_persistent else others
    if not all(map(is_local, others)):
        return []
    homes = [real(folder) for folder in (load, *others)]
    note_run(homes[0], homes[1:], BOTH_TRACKERS if reads_train_state else TEXT_TRACKER)
    return homes
