"""Says whether the fixes are on in an actor that another actor starts with variables of its own.

Takes a runtime environment as JSON, and the names of the variables that the driver forwards.
"""

import json
import os
import sys
import tempfile
from unittest import mock

from ray_actor import LOCAL_ONLY

os.environ.update(LOCAL_ONLY)  # Ray reads these on import.

import ray


@ray.remote
class Worker:
    def has_fixes(self):
        package = sys.modules.get("megatron_ckpt_fix")
        return bool(package) and "pending" in package.status().values()


@ray.remote
class Controller:
    def ask_worker(self):
        worker = Worker.options(runtime_env={"env_vars": {"RANK": "0"}}).remote()
        return ray.get(worker.has_fixes.remote())


if __name__ == "__main__":
    runtime_env = json.loads(sys.argv[1]) | {"env_vars": {k: os.environ[k] for k in sys.argv[2:]}}
    # Like a cluster that was up before, this one inherits nothing from `megatron-ckpt-fix run`.
    path = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(p for p in path if "megatron_ckpt_fix" not in p)
    # Even with the dashboard and reporting off, that process asks for cloud metadata.
    no_server = mock.patch("ray._private.node.Node.start_api_server")
    with tempfile.TemporaryDirectory() as folder, no_server:
        ray.init(
            address="local",
            runtime_env=runtime_env,
            num_cpus=2,
            object_store_memory=2**27,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
        )
        try:
            controller = Controller.remote()
            print(json.dumps(ray.get(controller.ask_worker.remote(), timeout=120)))
        finally:
            ray.shutdown()
