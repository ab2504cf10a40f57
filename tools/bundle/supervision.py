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
_SECONDS_TO_LOG, _SECONDS_TO_END = 1, 2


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
        _log_stacks(process.pid)
    except KeyboardInterrupt:
        entry = failed("the run was interrupted") | {"interrupted": True}
    finally:
        _end_session(process.pid)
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


def _log_stacks(session: int) -> None:
    """An aborted Python logs where it stands, word by word, so they take turns at the shared log.

    All are stopped first, or a rank would leave its collective when its peer ends. Children go
    before their parents, since the kernel hangs up on stopped orphans.
    """
    waiting = _members(session)
    for member in waiting:
        _send(member, signal.SIGSTOP)
    while waiting:
        member = max(waiting.keys() - waiting.values())
        del waiting[member]
        _send(member, signal.SIGABRT)
        _send(member, signal.SIGCONT)
        deadline = time.monotonic() + _SECONDS_TO_LOG
        while member in _members(session) and time.monotonic() < deadline:
            time.sleep(0.01)


def _end_session(session: int) -> None:
    """The ranks have process groups of their own, so only the session holds them all."""
    deadline = time.monotonic() + _SECONDS_TO_END
    while (members := _members(session)) and time.monotonic() < deadline:
        for member in members:
            _send(member, signal.SIGKILL)
        time.sleep(0.02)


def _send(process: int, number: signal.Signals) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(process, number)


def _members(session: int) -> dict[int, int]:
    """The session's living processes, each with its parent."""
    members = {}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has ended since.
            if os.getsid(int(process)) == session:
                status = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2]
                state, parent = status.split()[:2]
                if state != b"Z":
                    members[int(process)] = int(parent)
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
