"""`convert`: plans the output from the index, writes it, verifies it, and only then names it."""

import functools
import gc
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...runtime.disk import ancestry, guard_record, sidecar
from ...runtime.errors import CheckpointFixError, Damaged
from ...runtime.paths import CONFIG, INDEX, MANIFEST, SHARD, TRAIN_STATE, is_sidecar
from ...runtime.wording import some_of
from ..check.findings import Finding, Report
from ..check.run import check_location
from ..publishing import Draft, copy_files, drafting, require_megatrons, write_manifest
from ..reader.checkpoint import Checkpoint
from ..reader.facts import Facts, read_facts
from ..reader.files import leftovers, open_complete, read_manifest, sha256_of
from ..reader.locate import Interrupted, Location
from ..reader.saved_maps import usable_maps
from ..reader.step_folders import locate_one
from ..workers import Team
from .index import pickled_index
from .reshardable import as_reshardable, outline_of
from .shards import Contents, write_shards
from .tensors import Unconvertible
from .weights_only import amend_run_config, record_of_weights, weights_of


@dataclass
class Conversion:
    path: str
    output: str
    format: str | None  # That of the input's distributed optimizer.
    weights_only: bool
    findings: list[Finding]  # What is wrong with the input, and so with the output.
    notes: list[str]


def convert(
    given: str, output: str, team: Team, weights_only: bool, experts_apart: bool | None = None
) -> Conversion:
    location = team.on_every_rank(lambda: _located(given))
    with drafting(location, output, "convert", team) as draft:
        result = _write_draft(draft, weights_only, experts_apart, team)
        gc.collect()  # The input's index and the plan must not be held beside the output's index.
        report = _verified(draft, team)
        result.findings = report.findings
        result.notes += report.notes + team.on_first_rank(draft.notes_on_the_rest)
        team.on_first_rank(draft.publish)
    return result


def _located(given: str) -> Location:
    location = locate_one(given)
    try:
        require_megatrons(location.folder, "convert")
    except Interrupted as error:
        raise Interrupted(f"{error}. `megatron-ckpt-fix repair` makes a whole copy") from None
    return location


def _write_draft(
    draft: Draft, weights_only: bool, experts_apart: bool | None, team: Team
) -> Conversion:
    source = draft.source.folder
    checkpoint = open_complete(source, team)
    facts = read_facts(checkpoint, draft.source.name, team)
    if facts.run_config_damage:
        raise Damaged(facts.run_config_damage)
    outline = team.on_every_rank(lambda: outline_of(checkpoint))
    try:
        if weights_only:
            contents = team.on_every_rank(lambda: weights_of(checkpoint))
        else:
            contents = as_reshardable(checkpoint, outline, experts_apart, team)
    except Unconvertible as cause:
        advice = "" if weights_only else ". --weights-only keeps the weights alone"
        raise CheckpointFixError(f"{source} cannot be converted: {cause}{advice}") from None
    notes = [] if weights_only else _notes(checkpoint, facts, contents)
    notes += _write(checkpoint, contents, draft.folder, weights_only, team)
    return Conversion(str(source), str(draft.target), outline.format, weights_only, [], notes)


def _write(
    checkpoint: Checkpoint, contents: Contents, folder: Path, weights_only: bool, team: Team
) -> list[str]:
    """Gives notes."""
    manifest = _checked_manifest(checkpoint.folder, team)
    places, described = write_shards(checkpoint, contents, folder, team)
    own = {INDEX, CONFIG, MANIFEST, *leftovers(checkpoint), *(i.file for i in checkpoint.items)}
    names = os.listdir(checkpoint.folder)
    own.update(name for name in names if is_sidecar(name) or SHARD.match(name))
    copy_files(checkpoint.folder, folder, team, without=own - {TRAIN_STATE})

    def seal() -> list[str]:
        (folder / INDEX).write_bytes(pickled_index(contents.tensors, places))
        shutil.copyfile(checkpoint.folder / CONFIG, folder / CONFIG)
        sidecar.write(folder, described | {INDEX: sidecar.describe(folder / INDEX)})
        if weights_only:
            amend_run_config(folder)
        return _carry_records_over(checkpoint.folder, folder, weights_only)

    notes = team.on_first_rank(seal)
    if manifest:
        write_manifest(folder, sorted({*manifest, *described}), team)
    return notes


def _checked_manifest(folder: Path, team: Team) -> list[str]:
    """The files that integrity.json lists. A new one must not vouch for what the old one denies."""
    manifest = team.on_every_rank(functools.partial(read_manifest, folder))
    paths = [folder / name for name in manifest]
    digests = team.map(
        f"Checking {MANIFEST}", sha256_of, paths, lambda p: p.stat().st_size if p.exists() else 0
    )
    if wrong := [
        name for name, found in zip(manifest, digests, strict=True) if found != manifest[name]
    ]:
        raise Damaged(f"these files differ from what {folder / MANIFEST} records: {some_of(wrong)}")
    return list(manifest)


def _carry_records_over(source: Path, folder: Path, weights_only: bool) -> list[str]:
    if line := ancestry.read(source):
        ancestry.write(folder, line._replace(has_optimizer=False) if weights_only else line)
    try:
        if record := guard_record.read(source):
            kept = record_of_weights(record) if weights_only else record
            guard_record.write(folder, folder / INDEX, kept)
    except Damaged as error:
        return [f"A resume from the output cannot be verified: {error}."]
    return []


def _verified(draft: Draft, team: Team) -> Report:
    """The check compares each master weight with its weight, and so sees misplaced state."""
    report = check_location(draft.location, team).report
    if report.findings:
        before = check_location(draft.source, team).report
        for finding in before.findings:
            if finding.kind == "damaged" and report.has("damaged"):
                raise Damaged(finding.problem)
        # The check finds more faults of the steps where they are common state.
        for finding in draft.reworded(report, draft.target).findings:
            if not (before.has(finding.kind) or finding.kind.startswith("step")):
                raise CheckpointFixError(
                    f"nothing was written, since the result fails its check: {finding.problem}"
                )
    return draft.reworded(report, draft.final_folder)


def _notes(checkpoint: Checkpoint, facts: Facts, contents: Contents) -> list[str]:
    """On unusable maps, and on limits that the job's own `fully_reshardable` would have too."""
    saved = usable_maps(checkpoint)
    notes = [f"{saved.flaw}. So the state was found by its content."] if saved.flaw else []
    if any(
        checkpoint.tensors[pieces[0].chunk.key].dtype == "int16" != tensor.dtype
        for tensor in contents.tensors.values()
        for pieces in tensor.chunks.values()
        if pieces
    ):
        notes.append(
            "Its master weights are the remainders of store_param_remainders. Stock Megatron "
            "cannot load those from any fully_reshardable checkpoint, so resume it with the fixes."
        )
    sizes = [size for name, size in facts.settings.items() if name.endswith("glu_interleave_size")]
    if any(sizes) or any(each.interleaved for each in saved.maps):
        notes.append(
            "With GLU interleaving, the optimizer's state is in an order of each rank's own. Keep "
            "the tensor-parallel sizes, also the experts', or a resume mixes that state up."
        )
    return notes
