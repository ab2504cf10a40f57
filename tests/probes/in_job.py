"""Runs named functions of a test module as ranks of the selftest's job, on stock and fixed."""

import importlib
import sys
import tempfile
from pathlib import Path

from serving import serve

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed


def on_stock_and_fixed(name):
    work, results = getattr(importlib.import_module(module), name), []
    for disable in ("all", ""):
        try:
            results.append(launcher.run(work, int(ranks), disable, name)[0])
        except RankFailed as error:
            results.append(str(error))
    return results


if __name__ == "__main__":
    adam, module, ranks = sys.argv[1:]
    machine.prepare(adam, False)
    with tempfile.TemporaryDirectory() as folder:
        launcher = Launcher(adam, False, Path(folder), fork=True)
        serve(on_stock_and_fixed)
