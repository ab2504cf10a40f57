"""`check`: is a checkpoint complete and intact, and does it make sense?"""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from ...runtime import settings
from ...runtime.disk.allowlist import GETATTR, KNOWN, NESTING, RESOLVE
from ...runtime.disk.layout_map import ShardMap
from ...runtime.errors import Damaged
from ...runtime.optimizer_names import OPTIMIZERS
from ...runtime.paths import COMMON, MANIFEST, RUN_CONFIG
from ..masters.buckets import buckets_of
from ..masters.links import Link, Links, find_links
from ..reader.catalogue import Item
from ..reader.checkpoint import Checkpoint
from ..reader.dtypes import BY_STORAGE, DTYPES
from ..reader.facts import Facts, read_facts
from ..reader.files import damaged_files, open_checkpoint, read_manifest, sha256_of
from ..reader.locate import Interrupted, Location, locate
from ..reader.step_folders import Found
from ..workers import Team
from .consistency import check_facts, check_folder, check_maps
from .findings import Report
from .lost_step import check_step_is_saved
from .rounding import Judge, why_not_comparable
from .scan import Scanned, Scanner
from .values import Mismatch

_TRUSTED_BY_TORCH = re.compile(
    r"torch\.(_utils\._rebuild_\w+|_tensor\._rebuild_from_type_v2|serialization\._get_layout"
    r"|storage\.UntypedStorage|nn\.parameter\.Parameter|Size|Tensor|device)"
    r"|_codecs\.encode|collections\.Counter|numpy\.dtypes\.\w+"
)
_UNKNOWN_FILE = ""  # For damage that an earlier step met, which the scan will name again.


class Checked(NamedTuple):
    report: Report
    rebuildable: list[Link]


def check(given: str, team: Team, quick: bool = False) -> Report:
    try:
        location = team.on_every_rank(lambda: locate(given))
    except Damaged as error:
        report = Report(given)
        report.add("damaged", error)
        return report
    return check_location(location, team, quick).report


def check_each(found: Found, team: Team, quick: bool = False) -> list[Report]:
    reports = [check(path, team, quick) for path in found.checkpoints]
    for path, problem in found.missing.items():
        reports.append(Report(path))
        reports[-1].add("damaged", problem)
    return reports


def check_location(location: Location, team: Team, quick: bool = False) -> Checked:
    report, rebuildable = Report(str(location.folder), notes=list(location.notes)), []
    damage: dict[str, str] = {}  # By file.
    try:
        checkpoint = open_checkpoint(location.folder, team)
        damage = damaged_files(checkpoint, team)
        check_folder(checkpoint, report)
        maps, facts = check_maps(checkpoint, team, report), None
        try:
            facts = read_facts(checkpoint, location.name, team)
            if facts.run_config_damage:
                damage[RUN_CONFIG] = facts.run_config_damage
            check_facts(checkpoint, location, facts, report)
        except Damaged as error:
            damage.setdefault(_UNKNOWN_FILE, str(error))
        if not quick:
            rebuildable = _check_bytes(checkpoint, facts, maps, damage, team, report)
        _check_manifest(location.folder, set(damage), quick, team, report)
    except Damaged as error:
        report.add("interrupted" if isinstance(error, Interrupted) else "damaged", error)
    for name in sorted(damage.keys() - {_UNKNOWN_FILE} or damage):
        report.add("damaged", damage[name])
    return Checked(report, rebuildable)


def _check_bytes(
    checkpoint: Checkpoint,
    facts: Facts | None,
    maps: list[ShardMap],
    damage: dict[str, str],
    team: Team,
    report: Report,
) -> list[Link]:
    """Adds each further file that is damaged to `damage`."""
    buckets, links = buckets_of(checkpoint, maps), None
    obstacle = why_not_comparable(checkpoint, facts, maps) if facts else ""
    if facts and not (damage or obstacle):
        try:
            links = find_links(checkpoint, buckets, facts, team)
        except Damaged as error:
            damage[_UNKNOWN_FILE] = str(error)
    scanner = Scanner(checkpoint, links or Links.of_gaps(buckets))
    items = [item for item in checkpoint.items if item.file not in damage]
    results = dict(zip(items, team.map("Checking", scanner.scan, items, scanner.cost), strict=True))
    report.bytes_read = sum(item.length for item in items)
    for item, result in results.items():
        if result.damage:
            damage.setdefault(item.file, result.damage)
    _report_values(results, report)
    _report_names(checkpoint, results, report)
    if obstacle:
        report.notes.append(obstacle)
    if facts and not damage:
        check_step_is_saved(checkpoint, facts, team, report)
    if damage or not (facts and links):
        return []
    mismatches: dict[int, Mismatch] = defaultdict(Mismatch)
    for number, found in (each for result in results.values() for each in result.mismatches):
        mismatches[number] = mismatches[number].plus(found)
    return Judge(checkpoint, facts, links, team, report).judge(dict(mismatches))


def _report_values(results: dict[Item, Scanned], report: Report) -> None:
    not_finite: Counter[str] = Counter()
    negative: Counter[str] = Counter()
    for item, result in results.items():
        not_finite[item.key] += result.not_finite
        negative[item.key] += result.negative
    if total := not_finite.total():
        report.add(
            "not-finite", f"These tensors hold NaN or infinity, {total:,} in all", +not_finite
        )
    if total := negative.total():
        report.add(
            "negative-second-moment",
            f"These second moments hold negative values, {total:,} in all",
            +negative,
        )


def _report_names(checkpoint: Checkpoint, results: dict[Item, Scanned], report: Report) -> None:
    common = results.get(checkpoint.common, Scanned())
    if checkpoint.common.file == COMMON and (classes := common.names.intersection(OPTIMIZERS)):
        report.add("optimizer-classes", f"{COMMON} names optimizer classes", classes)
    names = checkpoint.index_names.union(*(result.names for result in results.values()))
    dtypes = (f"torch.{name}" for name in DTYPES)
    others = names.difference(
        KNOWN, OPTIMIZERS, NESTING, BY_STORAGE, dtypes, [GETATTR, RESOLVE], settings.allowed()
    )
    if unknown := sorted(name for name in others if not _TRUSTED_BY_TORCH.fullmatch(name)):
        report.notes.append(
            "A load with the fixes rebuilds enums and dataclasses that the job has imported, and "
            "replaces other unknown objects in saved arguments and configs with placeholders. "
            f"Anywhere else it refuses them, unless you list them in {settings.ALLOW}. These "
            f"names are not on the allowlist: {', '.join(unknown)}."
        )


def _check_manifest(folder: Path, known: set[str], quick: bool, team: Team, report: Report) -> None:
    manifest = team.on_every_rank(lambda: read_manifest(folder))
    listed = {name: digest for name, digest in manifest.items() if name not in known}
    present = [name for name in listed if (folder / name).is_file()]
    wrong = listed.keys() - set(present)
    if not quick:
        paths = [folder / name for name in present]
        digests = team.map(f"Checking {MANIFEST}", sha256_of, paths, lambda p: p.stat().st_size)
        wrong |= {
            name for name, found in zip(present, digests, strict=True) if found != listed[name]
        }
    if wrong:
        report.add(
            "manifest-mismatch",
            f"These files are missing, or differ from what {MANIFEST} records",
            wrong,
        )
