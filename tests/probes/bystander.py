"""Does to the import what other people's programs do, and prints what it then says and runs."""

import importlib
import json
import logging.handlers
import sys
import threading

log = logging.handlers.BufferingHandler(1000)
logging.getLogger("megatron_ckpt_fix").addHandler(log)


def import_megatron():
    importlib.import_module("megatron.core.optimizer")
    return importlib.import_module("megatron.core.optimizer_param_scheduler")


def seen(plugin):
    code = import_megatron().OptimizerParamScheduler.load_state_dict.__code__
    return [plugin.status()["scheduler-adds-steps"], "in memory" in code.co_filename]


def threads_and_reloads():
    import megatron_ckpt_fix as plugin

    import_megatron()
    sys.setswitchinterval(1e-5)
    found = {"threads": []}
    for _ in range(3):
        plugin.revert()
        threads = [threading.Thread(target=plugin.apply) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        found["threads"].append([*seen(plugin), "shadowed" in plugin.status().values()])
    sys.setswitchinterval(5e-3)

    importlib.reload(sys.modules["megatron_ckpt_fix._activation"])
    found["reloaded"] = seen(importlib.reload(plugin))
    for name in [name for name in sys.modules if name.startswith("megatron_ckpt_fix")]:
        del sys.modules[name]
    again = importlib.import_module("megatron_ckpt_fix")
    found["imported anew"] = seen(again)
    again.revert()
    found["reverted"] = seen(plugin)
    return found


def on_a_patched_tree():
    """The tree carries the guard. An optimizer's scheduler is made before or after the import."""
    if sys.argv[2] == "first":
        importlib.import_module("megatron_ckpt_fix")
    module = import_megatron()
    module.make_known(early := threading.Event())
    from megatron.core.ckpt_fix.errors import CheckpointFixError as TakenEarly
    from megatron.core.ckpt_fix.errors import Damaged

    import megatron_ckpt_fix as plugin
    from megatron_ckpt_fix.runtime.guard import participants

    module.make_known(late := threading.Event())
    from megatron.core.ckpt_fix.errors import CheckpointFixError

    return {
        "known": [id(each) in participants._seen for each in (early, late)],
        "one helper": module.make_known is participants.make_known,
        "one error": [
            CheckpointFixError is plugin.CheckpointFixError,
            issubclass(Damaged, plugin.CheckpointFixError),
            issubclass(plugin.CheckpointFixError, TakenEarly),
        ],
        "states": [plugin.status()["guard"], *seen(plugin)],
    }


def too_old():
    import megatron_ckpt_fix as plugin

    found = {"seen": seen(plugin)}
    importlib.import_module("megatron.core.dist_checkpointing.strategies.torch")
    return found | {"applied": "applied" in plugin.status().values()}


result = globals()[sys.argv[1]]()
print(json.dumps(result | {"warnings": [record.getMessage() for record in log.buffer]}))
