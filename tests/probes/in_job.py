"""Runs named functions of a test module as ranks of the selftest's job, and prints each result."""

import importlib
import json
import sys
import tempfile
from pathlib import Path

from megatron_ckpt_fix import status
from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed

if __name__ == "__main__":
    adam, module, calls = sys.argv[1:]
    machine.prepare(adam, False)
    status()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        launcher = Launcher(adam, False, Path(folder), fork=True)
        for label, (name, ranks, disable) in json.loads(calls).items():
            work = getattr(importlib.import_module(module), name)
            try:
                results[label] = launcher.run(work, ranks, disable, name)
            except RankFailed as error:
                results[label] = str(error)
    print(json.dumps(results))
