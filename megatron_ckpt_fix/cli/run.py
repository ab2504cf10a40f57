"""Run a command with the fixes on, in it and in every Python process that it starts."""

import argparse
import contextlib
import errno
import os
import re
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..runtime import settings
from ..runtime.errors import CheckpointFixError

_STARTUP = str(Path(__file__).resolve().parents[1] / "_startup")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--trace DIR] -- COMMAND..."
    parser.add_argument("--trace", metavar="DIR", help="record each step there, for `parity`")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def run(options: argparse.Namespace) -> NoReturn:
    """Becomes the command, so that its signals, streams and exit status need no relay."""
    command = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not (command and command[0]):
        raise CheckpointFixError("run needs a command: megatron-ckpt-fix run -- python train.py")
    if flag := _flag_that_skips_startup(command):
        raise CheckpointFixError(
            f"with -{flag}, Python would start without the fixes: leave that option out, or "
            "add `import megatron_ckpt_fix` to the script"
        )
    path = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
    env = _environment() | {"PYTHONPATH": path}
    if options.trace is not None:
        env[settings.TRACE] = _trace_folder(options.trace)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):  # The command would inherit that.
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no `#!` line, which a shell would run.
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], env)
        raise CheckpointFixError(f"cannot run {command[0]!r}: {error.strerror}") from None


def _environment() -> dict[str, str]:
    """Without the LC_CTYPE that Python sets for itself in the C locale (PEP 538)."""
    env = dict(os.environ)
    with contextlib.suppress(OSError):  # Only Linux keeps the variables as they were given.
        given = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        env.pop("LC_CTYPE", None)
        for name, _, value in (each.partition("=") for each in given):
            if name == "LC_CTYPE":
                env[name] = value
    return env


def _trace_folder(given: str) -> str:
    """Made now, so that a mistake costs no start of the job."""
    if not given.strip():
        raise CheckpointFixError("--trace needs the name of a folder")
    folder = os.path.abspath(os.path.expanduser(given))
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise CheckpointFixError(f"cannot write a trace to {given}: {reason}") from None
    return folder


def _flag_that_skips_startup(command: Sequence[str]) -> str | None:
    if not re.fullmatch(r"python[\d.]*", Path(command[0]).name):
        return None
    words = iter(command[1:])
    for word in words:
        # Single letters, then perhaps one that takes a value.
        if not (found := re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word, re.DOTALL)):
            break
        flags, takes_value, value = found.groups()
        if skipping := set(flags) & set("EIS"):
            return min(skipping)
        if takes_value in ("c", "m"):
            break
        if takes_value and not value:
            next(words, None)
    return None
