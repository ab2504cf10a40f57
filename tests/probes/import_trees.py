"""Imports the files of each given tree on top of the installed Megatron, and prints the failures.

Megatron is imported once, and each tree gets a forked process.
"""

import importlib.util
import json
import multiprocessing
import sys
from pathlib import Path

import megatron.core
import megatron.core.optimizer


def import_tree(root):
    megatron.core.__path__.append(str(root / "megatron/core"))
    try:
        for file in sorted(root.rglob("[!_]*.py")):
            name = ".".join(file.relative_to(root).with_suffix("").parts)
            if ".ckpt_fix." in name:
                importlib.import_module(name)
            elif "ckpt_fix" in file.read_text():
                spec = importlib.util.spec_from_file_location(name, file)
                spec.loader.exec_module(importlib.util.module_from_spec(spec))
    except Exception as error:
        return f"{root.name}: {name}: {error!r}"


with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    results = pool.map(import_tree, map(Path, sys.argv[1:]), chunksize=1)
print(json.dumps([result for result in results if result]))
