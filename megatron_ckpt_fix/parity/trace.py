"""A trace on disk: a folder with one file of JSON Lines for each process. Needs no torch."""

import fnmatch
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.errors import CheckpointFixError, require_version

_VERSION = 1
_PATTERN = "rank*.jsonl"

# The stages of a step, in order. The first and the last have a component for each part of state.
STATE, INPUTS, OUTPUTS, GRADIENTS, UPDATE = STAGES = (
    "state",
    "inputs",
    "outputs",
    "gradients",
    "update",
)
Stages = dict[str, dict[str, dict[str, Any]]]  # By stage, component and name. None: not readable.


class Values(NamedTuple):
    names: list[str]  # Shared between steps.
    values: list[Any]


class Step(NamedTuple):
    position: int | None  # The iteration, if the loop is one that we know.
    stages: dict[tuple[str, str], Values]


@dataclass
class Leg:
    """The steps that one process took in a row, with no load between them."""

    loads: list[tuple[str, float]] = field(default_factory=list)  # Before them: path and time.
    saves: list[tuple[str, float, int]] = field(default_factory=list)  # And after how many steps.
    steps: list[Step] = field(default_factory=list)


class Writer:
    """Each line is one write, so a kill can cut only the last."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        started = time.time_ns()
        self._path = folder / f"rank{rank}.{started}.{os.getpid()}.jsonl"
        self._names: dict[str, Any] = {}
        self._steps = 0
        self._write({"trace": _VERSION, "rank": rank, "ranks": ranks, "started": started})

    def checkpoint(self, event: str, path: str) -> None:
        self._write({"event": event, "path": path, "time": time.time()})

    def step(self, position: int | None, stages: Stages) -> None:
        names = {s: {c: list(each) for c, each in parts.items()} for s, parts in stages.items()}
        if names != self._names:
            self._names = names
            self._write({"event": "names", **names})
        values = {s: {c: [*v.values()] for c, v in parts.items()} for s, parts in stages.items()}
        self._steps += 1
        self._write({"event": "step", "count": self._steps, "position": position, **values})

    def _write(self, line: dict[str, Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(json.dumps(line, separators=(",", ":")) + "\n")
        except OSError as error:
            raise CheckpointFixError(f"cannot write the trace {self._path}: {error}") from error


class Trace:
    """Reads one rank at a time, since a large job's trace would not fit in memory."""

    def __init__(self, *folders: Path) -> None:
        self.name = ", ".join(map(str, folders))
        self._files: dict[int, list[tuple[int, Path]]] = defaultdict(list)
        sizes = set()
        for path in (path for folder in folders for path in _files_in(folder)):
            if header := _header(path):
                self._files[header["rank"]].append((header["started"], path))
                sizes.add(header["ranks"])
        if not sizes:
            raise CheckpointFixError(
                f"{self.name} holds no trace: record one with `megatron-ckpt-fix run --trace DIR "
                "-- COMMAND`, and let the job take an optimizer step"
            )
        if len(sizes) > 1:
            raise CheckpointFixError(
                f"{self.name} mixes jobs of {' and '.join(map(str, sorted(sizes)))} ranks: give "
                "each job a folder of its own"
            )
        (self.ranks,) = sizes
        if len(self._files) < self.ranks:
            missing = next(rank for rank in range(self.ranks) if rank not in self._files)
            raise CheckpointFixError(
                f"{self.name} has no trace of rank {missing} of {self.ranks}. If the nodes do not "
                "share that folder, copy their files into one"
            )

    def legs(self, rank: int) -> list[Leg]:
        """In the order in which they ran."""
        return [leg for _, path in sorted(self._files[rank]) for leg in _legs_in(path)]


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise CheckpointFixError(f"{folder} is not a folder: give the one that --trace named")
    paths = [folder / name for name in fnmatch.filter(os.listdir(folder), _PATTERN)]
    for path in paths:
        if not path.is_file():  # It may stand for the very run that is to be judged.
            raise CheckpointFixError(f"{path} is not a file, or is a link that leads to none")
    return paths


def _lines(path: Path) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if line.strip():
                    yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                if line.endswith(b"\n"):  # Else a kill has cut it short.
                    raise _damaged(path, number, error) from None


def _header(path: Path) -> dict[str, int] | None:
    for number, header in _lines(path):
        version = header.get("trace") if isinstance(header, dict) else None
        if isinstance(version, int):
            require_version(version, _VERSION, path)
        fields = ("rank", "ranks", "started")
        if version != _VERSION or not all(isinstance(header.get(key), int) for key in fields):
            raise _damaged(path, number, "it is not the start of a trace")
        if not 0 <= header["rank"] < header["ranks"]:
            raise _damaged(path, number, "its rank is not in the job")
        return dict(header)
    return None


def _legs_in(path: Path) -> list[Leg]:
    legs, count = [Leg()], 0
    names: dict[str, Any] = {}
    for number, line in _lines(path):
        try:
            if "trace" in line and not count:
                continue
            if line["event"] == "names":
                names = line
            elif line["event"] == "step":
                count += 1
                if line["count"] != count:
                    raise ValueError("a step before it is missing")
                legs[-1].steps.append(_step(line, names))
            elif line["event"] == "save":
                legs[-1].saves.append((str(line["path"]), float(line["time"]), len(legs[-1].steps)))
            elif line["event"] == "load":
                if legs[-1].steps:
                    legs.append(Leg())
                legs[-1].loads.append((str(line["path"]), float(line["time"])))
            else:
                raise ValueError("its event is unknown")
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise _damaged(path, number, error) from None
    # A last load after training, as of the best weights for a test, resumes nothing.
    return legs if legs[-1].steps or not count else legs[:-1]


def _step(line: dict[str, Any], names: dict[str, Any]) -> Step:
    stages = {
        (stage, component): Values(_checked(each, str), _checked(line[stage][component], object))
        for stage in STAGES
        for component, each in names[stage].items()
    }
    if not stages or any(len(each.names) != len(each.values) for each in stages.values()):
        raise ValueError("its values do not fit the names")
    position = line["position"]
    if not (position is None or (isinstance(position, int) and abs(position) < 2**63)):
        raise ValueError("its position is not an iteration")
    return Step(position, stages)


def _checked(items: Sequence[Any], kind: type) -> list[Any]:
    if not (isinstance(items, list) and all(isinstance(item, kind) for item in items)):
        raise ValueError("a list is expected")
    return items


def _damaged(path: Path, line: int, reason: object) -> CheckpointFixError:
    text = f"it lacks {reason}" if isinstance(reason, KeyError) else reason
    return CheckpointFixError(f"{path} is damaged in line {line} ({text}): record it again")
