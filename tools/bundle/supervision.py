"""Runs one step in a session of its own, and says what became of it, whatever it does."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

RESULT = "result.json"  # A step's `outcome`, `reason` and `figures`, in its folder.

_OUTPUT = "step.log"
_MOST_LOGS, _MOST_CHARACTERS = 8, 6000
_SECONDS_TO_END = 2


def supervise(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], limit: float
) -> dict[str, Any]:
    """The step's entry in the report."""
    folder.mkdir()
    start = time.monotonic()
    with (folder / _OUTPUT).open("ab") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        entry = _result(folder, process.wait(limit))
    except subprocess.TimeoutExpired:
        entry = failed(f"it had not ended after its limit of {limit:.0f} s")
        _end_session(process.pid, signal.SIGABRT)  # Each Python then logs where it stands.
    except KeyboardInterrupt:
        entry = failed("the run was interrupted") | {"interrupted": True}
    finally:
        _end_session(process.pid, signal.SIGKILL)
        process.poll()
    entry["seconds"] = round(time.monotonic() - start, 1)
    if entry["outcome"] == "failed":
        entry["logs"] = _logs(folder)
    return entry


def failed(reason: str) -> dict[str, Any]:
    return {"outcome": "failed", "reason": reason, "figures": {}}


def _result(folder: Path, status: int) -> dict[str, Any]:
    if status:
        last = _tail(folder / _OUTPUT).strip().rpartition("\n")[2]
        return failed(f"it ended with status {status}: {last}")
    try:
        return dict(json.loads((folder / RESULT).read_text()))
    except (OSError, ValueError) as error:
        return failed(f"it left no result: {error}")


def _end_session(session: int, number: signal.Signals) -> None:
    """The ranks have process groups of their own, so only the session holds them all."""
    deadline, told = time.monotonic() + _SECONDS_TO_END, set[int]()
    while (members := _members(session)) and time.monotonic() < deadline:
        for member in members - told:
            with contextlib.suppress(ProcessLookupError):
                os.kill(member, number)
        told |= members
        time.sleep(0.02)


def _members(session: int) -> set[int]:
    members = set()
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended since.
            if os.getsid(int(process)) == session:
                state = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2].split()[0]
                if state != b"Z":
                    members.add(int(process))
    return members


def _logs(folder: Path) -> dict[str, str]:
    """The ends of the step's own log and of its ranks': those with a traceback, then the newest."""
    tails = {file: _tail(file) for file in folder.rglob("*log") if file.is_file()}

    def interest(file: Path) -> tuple[bool, bool, float]:
        return file.name == _OUTPUT, "most recent call" in tails[file], file.stat().st_mtime

    chosen = sorted(tails, key=interest, reverse=True)[:_MOST_LOGS]
    return {str(file.relative_to(folder)): tails[file] for file in chosen}


def _tail(file: Path) -> str:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - _MOST_CHARACTERS, 0))
        return stream.read().decode(errors="replace")
