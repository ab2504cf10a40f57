"""The file of JSON Lines that `MEGATRON_CKPT_FIX_REPORT` names, for monitoring."""

import contextlib
import datetime
import errno
import json
import os
import time

from . import console, kinds, settings
from .errors import CheckpointFixError
from .paths import AnyPath, is_local

VERSION = 1

_complaints: set[str] = set()


def record(event: str, **fields: object) -> None:
    """Appends a line on rank 0. It never raises: monitoring must not stop a job."""
    try:
        if (path := settings.report_file()) and console.is_first_rank():
            now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
            line = {"version": VERSION, "time": now, "event": event, **fields}
            _append(path, f"{json.dumps(line, default=str)}\n".encode())
    except (OSError, CheckpointFixError) as error:
        if (value := os.environ.get(settings.REPORT, "")) not in _complaints:
            _complaints.add(value)
            console.show_warning(f"the report {value} will lack lines: {error}", kinds.STORAGE)


class Timer:
    """Made when a save or a load starts. One that fails is never finished, and has no line."""

    def __init__(self, event: str, format: str) -> None:
        self._event, self._format, self._start = event, format, time.monotonic()

    def finish(self, path: AnyPath, **fields: object) -> None:
        seconds = round(time.monotonic() - self._start, 3)
        shown = os.path.abspath(path) if is_local(path) else str(path)
        record(self._event, path=shown, format=self._format, seconds=seconds, **fields)


def _append(path: str, line: bytes) -> None:
    """In one write, since an actor and a critic may share the file."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(os.path.dirname(path))
    # Without O_NONBLOCK, a pipe that nobody reads would hang the job.
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o666)
    try:
        if os.write(file, line) < len(line):
            raise OSError(errno.EIO, "only part of a line was written")
    finally:
        os.close(file)
