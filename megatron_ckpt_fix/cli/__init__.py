"""The `megatron-ckpt-fix` command. Exit 0: all well. 1: it found a problem. 2: it could not run."""

import argparse
import signal
import sys
from collections.abc import Sequence

from .._activation import apply
from ..runtime.errors import CheckpointFixError
from . import doctor, patch, run, selftest

_COMMANDS = {"doctor": doctor, "selftest": selftest, "patch": patch, "run": run}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-ckpt-fix", description="Exact resumes for Megatron checkpoints."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    options = parser.parse_args(arguments)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # To clean up.
    try:
        apply()
        return int(_COMMANDS[options.command].run(options))
    except (CheckpointFixError, OSError) as error:
        print(f"megatron-ckpt-fix: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
