"""The `megatron-ckpt-fix` command. Exit 0: all well. 1: it found a problem. 2: it could not run."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from .._activation import apply
from ..runtime.errors import CheckpointFixError
from ._output import printable

_COMMANDS = (
    *("doctor", "selftest", "patch", "run"),
    *("inspect", "check", "diff", "repair", "convert"),
    *("list", "rollback", "prune"),
    "parity",
)


def main(arguments: Sequence[str] | None = None) -> int:
    # In this file, `list` is the command's module once that has been imported.
    words = [*(sys.argv[1:] if arguments is None else arguments)]
    parser = argparse.ArgumentParser(
        prog="megatron-ckpt-fix", description="Exact resumes for Megatron checkpoints."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    # Importing them all would take longer than an `inspect` does.
    for name in [word for word in words[:1] if word in _COMMANDS] or _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    options = parser.parse_args(words)
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # `run` must pass that on.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # To clean up.
    try:
        apply()
        status = int(options.run(options))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (CheckpointFixError, OSError) as error:
        lines = map(printable, str(error).split("\n"))
        print("megatron-ckpt-fix:", *lines, file=sys.stderr)
        return 2
    except MemoryError:
        print("megatron-ckpt-fix: out of memory", file=sys.stderr)
        return 2
    except (
        RecursionError
    ):  # What a parser could just read may still be too deep to compare or show.
        print("megatron-ckpt-fix: an input is nested too deeply to be read", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
