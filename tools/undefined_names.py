"""Patches a copy of a tree, and has ruff look for names that the patches leave undefined.

The engine has a check of its own. This one shares no code with it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from megatron_ckpt_fix import CheckpointFixError, patching
from megatron_ckpt_fix.fixes import FIXES


def added_by_patching(tree: Path) -> list[str]:
    """Raises if a fix is unrecognised. The tree itself is not changed."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "tree")
        shutil.copytree(tree, copy, ignore=shutil.ignore_patterns(".git", "__pycache__", "tests"))
        before = _undefined(copy)
        try:
            patching.patch(patching.find_tree(copy), [fix.name for fix in FIXES])
        except CheckpointFixError as error:
            raise CheckpointFixError(str(error).replace(str(copy), str(tree))) from None
        return sorted(_undefined(copy) - before)


def _undefined(root: Path) -> Counter[str]:
    options = "--isolated", "--no-cache", "--ignore-noqa", "--exit-zero", "--output-format=json"
    command = [sys.executable, "-m", "ruff", "check", *options, "--select=F821,F823", "."]
    findings = json.loads(subprocess.check_output(command, cwd=root))
    return Counter(
        f"{Path(each['filename']).relative_to(root.resolve())}: {each['message']}"
        for each in findings
    )


if __name__ == "__main__":
    try:
        if added := added_by_patching(Path(sys.argv[1])):
            sys.exit("\n".join(added))
    except CheckpointFixError as error:
        sys.exit(str(error))
    print("Every fix fits this tree, and none leaves a name undefined.")
