"""A new checkpoint is made under a temporary name, and gets its own only once it is verified."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..runtime.disk import pytorch_format
from ..runtime.disk.durable import sync
from ..runtime.errors import CheckpointFixError
from ..runtime.paths import LATEST_TRAIN_STATE, MANIFEST, TEMPORARY, TRACKER, is_local
from ..runtime.wording import some_of
from .check.findings import Report
from .reader.files import sha256_of
from .reader.locate import Location, iteration_in, require_torch_dist
from .workers import Team


class Draft(NamedTuple):
    """It is laid out as the input is: a run's folder with one iteration, or an iteration."""

    source: Location
    top: Path
    target: Path  # The name that `top` will get.

    @property
    def location(self) -> Location:
        source = self.source
        return source._replace(folder=self.top / source.name if source.parent else self.top)

    @property
    def folder(self) -> Path:
        return self.location.folder

    @property
    def final_folder(self) -> Path:
        return self.target / self.folder.relative_to(self.top)

    def notes_on_the_rest(self) -> list[str]:
        parent = self.source.parent
        others = set(os.listdir(parent)) - set(os.listdir(self.top)) if parent else ()
        return [f"The rest of {parent} was not copied: {some_of(others)}."] if others else []

    def reworded(self, report: Report, shown: Path) -> Report:
        """So that it names that folder, and not the temporary one."""

        def renamed(text: str) -> str:
            return text.replace(str(self.folder), str(shown))

        findings = [each._replace(problem=renamed(each.problem)) for each in report.findings]
        return Report(str(shown), findings=findings, notes=list(map(renamed, report.notes)))

    def publish(self) -> None:
        for path in (*self.top.rglob("*"), self.top):
            sync(path)
        self.target.mkdir()  # Fails if it has appeared meanwhile. A rename alone might replace it.
        os.replace(self.top, self.target)
        sync(self.target.parent)


def require_megatrons(folder: Path, command: str) -> None:
    require_torch_dist(folder)
    if pytorch_format.read_manifest(folder):
        raise CheckpointFixError(f"{folder} is not Megatron's, and `{command}` takes no other")


@contextlib.contextmanager
def drafting(source: Location, output: str, command: str, team: Team) -> Iterator[Draft]:
    """All ranks get the same draft. Unless it is published, nothing of it stays."""
    with contextlib.ExitStack() as stack:

        def begin() -> Draft:
            target = _new_folder(output, source, command)
            scratch = tempfile.TemporaryDirectory("", f"{TEMPORARY}{command}-", target.parent)
            draft = Draft(source, Path(stack.enter_context(scratch), "copy"), target)
            draft.folder.mkdir(parents=True)
            if source.parent:
                _write_trackers(source.parent, draft.location)
            return draft

        yield team.on_first_rank(begin)


def copy_files(source: Path, target: Path, team: Team, without: Container[str] = ()) -> None:
    """Follows links, lest a change to the copy go through one into the input."""

    def copy_file(path: Path) -> None:
        if not path.is_file():
            raise CheckpointFixError(f"{path} is not a file, and cannot be copied")
        copied = target / path.relative_to(source)
        shutil.copyfile(path, copied)
        copied.chmod(path.stat().st_mode & 0o777 | 0o600)

    files = team.on_first_rank(lambda: _copy_folders(source, target, without))
    team.map("Copying", copy_file, files, lambda path: path.stat().st_size if path.exists() else 0)


def write_manifest(folder: Path, names: Iterable[str], team: Team) -> None:
    """Megatron's integrity.json, for those of the files that exist."""
    kept = [folder / name for name in names if (folder / name).exists()]
    digests = team.map(f"Writing {MANIFEST}", sha256_of, kept, lambda path: path.stat().st_size)
    files = {path.name: digest for path, digest in zip(kept, digests, strict=True)}
    text = json.dumps({"algorithm": "sha256", "files": files}, indent=2)
    team.on_first_rank(lambda: (folder / MANIFEST).write_text(text))


def _new_folder(output: str, location: Location, command: str) -> Path:
    if not is_local(output):
        raise CheckpointFixError(f"{output!r} is not a path on a file system")
    if os.path.lexists(output):
        raise CheckpointFixError(f"{output} exists already: {command} writes only to a new folder")
    target = Path(os.path.realpath(output))
    if any(target.is_relative_to(each) for each in (location.folder, location.parent) if each):
        raise CheckpointFixError(f"{output} is inside the input, which {command} never changes")
    if not target.parent.is_dir():
        raise CheckpointFixError(f"the folder {target.parent} does not exist")
    if not os.access(target.parent, os.W_OK):
        raise CheckpointFixError(f"the folder {target.parent} is not writable")
    return target


def _write_trackers(parent: Path, copy: Location) -> None:
    """So that the output serves as a load path, as the input did."""
    iteration = iteration_in(copy.name)
    (copy.folder.parent / TRACKER).write_text(copy.name if iteration is None else str(iteration))
    if (parent / LATEST_TRAIN_STATE).exists():
        shutil.copyfile(parent / LATEST_TRAIN_STATE, copy.folder.parent / LATEST_TRAIN_STATE)


def _copy_folders(source: Path, target: Path, without: Container[str]) -> list[Path]:
    """Gives the files that belong in them."""
    files: list[Path] = []
    for folder, folders, names in os.walk(source, onerror=_raise, followlinks=True):
        here = Path(folder)
        if here == source:
            folders[:], names = ([n for n in each if n not in without] for each in (folders, names))
        above = {parent.resolve() for parent in (here, *here.parents)}
        for name in folders:
            if any(each.is_relative_to((here / name).resolve()) for each in (*above, target)):
                raise CheckpointFixError(
                    f"{here / name} links to a folder that holds it or the output"
                )
            (target / here.relative_to(source) / name).mkdir()
        files += [here / name for name in names]
    return files


def _raise(error: OSError) -> None:
    raise error
