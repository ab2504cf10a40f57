"""The product's own commands, as a user runs them."""

import json
import os
import subprocess
import sys
from typing import Any

from megatron_ckpt_fix.runtime import settings


def json_of(name: str, *arguments: object) -> Any:
    """Status 1 comes with a report too, of the problem that the command has found."""
    done = subprocess.run(
        [sys.executable, "-m", "megatron_ckpt_fix", name, "--json", *map(str, arguments)],
        env=os.environ | {settings.DISABLE: ""},
        capture_output=True,
        text=True,
    )
    if not done.stdout.strip():
        sys.exit(done.stderr.strip() or f"{name} ended with status {done.returncode}")
    return json.loads(done.stdout)
