"""`repair`: a mended copy. The input is only ever copied, and all changes are made to the copy."""

import contextlib
import functools
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.disk import pytorch_format, sidecar
from ..runtime.disk.durable import sync
from ..runtime.disk.journal import finish_interrupted_save
from ..runtime.errors import CheckpointFixError, Damaged
from ..runtime.paths import GUARD, LATEST_TRAIN_STATE, MANIFEST, TEMPORARY, TRACKER, is_local
from ..runtime.wording import some_of
from .check.findings import Finding, Report
from .check.run import check_location
from .masters.links import Link
from .reader.checkpoint import Checkpoint
from .reader.facts import read_facts
from .reader.files import leftovers, read_manifest, sha256_of
from .reader.locate import Location, iteration_in, require_torch_dist
from .reader.rank_zero import RankZero
from .reader.step_folders import locate_one
from .rewriting import rebuild_weight, replace_optimizer_classes, set_in_common_state
from .workers import Team, isolated

# A copy would have new checksums, and so hide these.
_BEYOND_REPAIR = ("damaged", "manifest-mismatch")


@dataclass
class Repair:
    path: str
    output: str | None = None  # None if nothing was written.
    repaired: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # What could not be recovered.
    notes: list[str] = field(default_factory=list)


def repair(given: str, output: str, team: Team) -> Repair:
    try:
        location = locate_one(given)
    except Damaged as error:
        report = Report(given)
        report.add("damaged", error)
        return Repair(given, findings=report.findings)
    with contextlib.suppress(Damaged):  # The check of the copy reports that.
        require_torch_dist(location.folder)
        if pytorch_format.read_manifest(location.folder):
            raise CheckpointFixError(f"{given} is not Megatron's, whose faults `repair` mends")
    target, result = _new_folder(output, location), Repair(str(location.folder))
    with tempfile.TemporaryDirectory(prefix=f"{TEMPORARY}repair-", dir=target.parent) as scratch:
        top = Path(scratch, "copy")
        copy = location._replace(folder=top / location.name if location.parent else top)
        _copy(location.folder, copy.folder, team)
        if location.parent:
            _write_trackers(location.parent, copy)
        report, rebuildable = check_location(copy, team)
        if report.has("interrupted"):
            finish_interrupted_save(copy.folder)
            result.repaired.append("Finished an interrupted save.")
            report, rebuildable = check_location(copy, team)
        if report.has(*_BEYOND_REPAIR):
            return _concluded(Repair(result.path), report, copy.folder, location.folder)
        unmended: list[str] = []
        result.repaired += _mend(Checkpoint(copy.folder), rebuildable, team, unmended)
        if result.repaired:
            report = check_location(copy, team).report
            if report.has(*_BEYOND_REPAIR):
                raise CheckpointFixError(f"the copy fails its check: {report.findings[0].problem}")
        report.notes += unmended
        if location.parent:
            if location.notes:
                result.repaired.append(f"Made both trackers name {location.name}.")
            if others := set(os.listdir(location.parent)) - set(os.listdir(top)):
                report.notes.append(
                    f"The rest of {location.parent} was not copied: {some_of(others)}."
                )
        _publish(top, target)
    result.output = str(target)
    return _concluded(result, report, copy.folder, target / copy.folder.relative_to(top))


def _new_folder(output: str, location: Location) -> Path:
    if not is_local(output):
        raise CheckpointFixError(f"{output!r} is not a path on a file system")
    if os.path.lexists(output):
        raise CheckpointFixError(f"{output} exists already: repair writes only to a new folder")
    target = Path(os.path.realpath(output))
    if any(target.is_relative_to(each) for each in (location.folder, location.parent) if each):
        raise CheckpointFixError(f"{output} is inside the input, which repair never changes")
    if not target.parent.is_dir():
        raise CheckpointFixError(f"the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise CheckpointFixError(f"the folder {target.parent} is not writable")
    return target


def _copy(source: Path, target: Path, team: Team) -> None:
    """Follows links, lest a change to the copy go through one into the input."""
    files: list[Path] = []
    for folder, folders, names in os.walk(source, onerror=_raise, followlinks=True):
        here = Path(folder)
        above = {parent.resolve() for parent in (here, *here.parents)}
        for name in folders:
            if any(each.is_relative_to((here / name).resolve()) for each in (*above, target)):
                raise CheckpointFixError(
                    f"{here / name} links to a folder that holds it or the output"
                )
        (target / here.relative_to(source)).mkdir(parents=True)
        files += [here / name for name in names]

    def copy_file(path: Path) -> None:
        if not path.is_file():
            raise CheckpointFixError(f"{path} is not a file, and cannot be copied")
        copied = target / path.relative_to(source)
        shutil.copyfile(path, copied)
        copied.chmod(path.stat().st_mode & 0o777 | 0o600)

    team.map("Copying", copy_file, files, lambda path: path.stat().st_size if path.exists() else 0)


def _mend(
    checkpoint: Checkpoint, rebuildable: list[Link], team: Team, notes: list[str]
) -> list[str]:
    folder, done = checkpoint.folder, []
    flaws = RankZero(checkpoint, read_facts(checkpoint, folder.name, team)).flaws
    manifest, changed = read_manifest(folder), {link.weight.file for link in rebuildable}
    if unused := leftovers(checkpoint):
        for path in (folder / name for name in unused):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        done.append(f"Dropped leftovers of other saves: {some_of(unused)}.")
    if rebuildable:
        rebuild = functools.partial(rebuild_weight, checkpoint)
        team.map("Rebuilding weights", rebuild, rebuildable, lambda link: link.weight.length)
        names = some_of(link.weight.key for link in rebuildable)
        (folder / GUARD).unlink(missing_ok=True)  # It has the fingerprints of the stale ones.
        done.append(f"Rebuilt stale weights from their masters: {names}.")
    if classes := isolated(
        functools.partial(replace_optimizer_classes, checkpoint), checkpoint.common
    ):
        changed.add(checkpoint.common.file)
        done.append(f"Replaced optimizer classes by their names: {', '.join(classes)}.")
    if changes := {path: value for flaw in flaws for path, value in flaw.changes.items()}:
        _update_sidecar(checkpoint, changed)  # The reader compares each item with it.
        if isolated(functools.partial(set_in_common_state, Checkpoint(folder)), changes):
            changed.add(checkpoint.common.file)
            done += [flaw.mended for flaw in flaws if flaw.changes]
        else:
            notes.append("The common state is pickled in a way that `repair` cannot amend.")
    _update_sidecar(checkpoint, changed)
    if done and manifest:
        kept = [folder / name for name in manifest if (folder / name).exists()]
        digests = team.map(f"Writing {MANIFEST}", sha256_of, kept, lambda p: p.stat().st_size)
        files = {path.name: digest for path, digest in zip(kept, digests, strict=True)}
        (folder / MANIFEST).write_text(
            json.dumps({"algorithm": "sha256", "files": files}, indent=2)
        )
    return done


def _update_sidecar(checkpoint: Checkpoint, changed: set[str]) -> None:
    if changed and (saved := checkpoint.stored.sidecar):
        described = {name: sidecar.describe(checkpoint.folder / name) for name in changed}
        sidecar.write(checkpoint.folder, saved.files | described)


def _write_trackers(parent: Path, copy: Location) -> None:
    """So that the output serves as a load path, as the input did."""
    iteration = iteration_in(copy.name)
    (copy.folder.parent / TRACKER).write_text(copy.name if iteration is None else str(iteration))
    if (parent / LATEST_TRAIN_STATE).exists():
        shutil.copyfile(parent / LATEST_TRAIN_STATE, copy.folder.parent / LATEST_TRAIN_STATE)


def _publish(top: Path, target: Path) -> None:
    for path in (*top.rglob("*"), top):
        sync(path)
    target.mkdir()  # Fails if it has appeared meanwhile, where a rename alone might replace it.
    os.replace(top, target)
    sync(target.parent)


def _concluded(result: Repair, report: Report, scratch: Path, shown: Path) -> Repair:
    def renamed(text: str) -> str:
        return text.replace(str(scratch), str(shown))

    result.findings = [each._replace(problem=renamed(each.problem)) for each in report.findings]
    result.notes = list(map(renamed, report.notes))
    return result


def _raise(error: OSError) -> None:
    raise error
