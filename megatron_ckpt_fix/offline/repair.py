"""`repair`: a mended copy. The input is only ever copied, and all changes are made to the copy."""

import contextlib
import functools
import shutil
from dataclasses import dataclass, field

from ..runtime.disk import sidecar
from ..runtime.disk.journal import finish_interrupted_save
from ..runtime.errors import CheckpointFixError, Damaged
from ..runtime.paths import GUARD
from ..runtime.wording import some_of
from .check.findings import Finding, Report
from .check.run import check_location
from .masters.links import Link
from .publishing import copy_files, drafting, require_megatrons, write_manifest
from .reader.checkpoint import Checkpoint
from .reader.facts import read_facts
from .reader.files import leftovers, read_manifest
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
        require_megatrons(location.folder, "repair")
    path, repaired = str(location.folder), []
    with drafting(location, output, "repair", team) as draft:
        copy_files(location.folder, draft.folder, team)
        report, rebuildable = check_location(draft.location, team)
        if report.has("interrupted"):
            finish_interrupted_save(draft.folder)
            repaired.append("Finished an interrupted save.")
            report, rebuildable = check_location(draft.location, team)
        if report.has(*_BEYOND_REPAIR):
            report = draft.reworded(report, location.folder)
            return Repair(path, findings=report.findings, notes=report.notes)
        unmended: list[str] = []
        repaired += _mend(Checkpoint(draft.folder), rebuildable, team, unmended)
        if repaired:
            report = check_location(draft.location, team).report
            if report.has(*_BEYOND_REPAIR):
                raise CheckpointFixError(f"the copy fails its check: {report.findings[0].problem}")
        if location.parent and location.notes:
            repaired.append(f"Made both trackers name {location.name}.")
        report.notes += unmended + draft.notes_on_the_rest()
        draft.publish()
    report = draft.reworded(report, draft.final_folder)
    return Repair(path, str(draft.target), repaired, report.findings, report.notes)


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
        write_manifest(folder, manifest, team)
    return done


def _update_sidecar(checkpoint: Checkpoint, changed: set[str]) -> None:
    if changed and (saved := checkpoint.stored.sidecar):
        described = {name: sidecar.describe(checkpoint.folder / name) for name in changed}
        sidecar.write(checkpoint.folder, saved.files | described)
