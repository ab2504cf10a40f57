"""Imports Megatron once, with one Adam class on one kind of device, and runs trials there."""

import gc
import os
import pickle
import signal
import sys
from pathlib import Path

from .._activation import status
from .request import Request, Result


def main(request_file: Path) -> None:
    """Writes one pickled result for each trial to standard output."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the ranks are ended too.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    request: Request = pickle.loads(request_file.read_bytes())

    from . import launch, machine, trial

    adam = machine.prepare(request.adam, request.on_gpu)
    status()  # Reads Megatron's source here, instead of in every rank.
    gc.freeze()  # Megatron calls gc.collect(), which would copy every page into each rank.
    fork = request.may_fork and (not request.on_gpu or launch.gpu_survives_fork())
    launcher = launch.Launcher(request.adam, request.on_gpu, request.folder, fork, request.timeout)
    for scenario, variants in request.trials:
        judgements = trial.run_trial(launcher, scenario, variants)
        pickle.dump(Result(scenario, "gpu" if request.on_gpu else "cpu", adam, judgements), results)
        results.flush()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
