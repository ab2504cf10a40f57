"""`megatron-ckpt-fix run` puts this folder on PYTHONPATH, so each new Python starts here."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))
_PACKAGE = "megatron_ckpt_fix"


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and ours stands in front."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _HERE]
    if importlib.machinery.PathFinder.find_spec(__name__):
        ours = sys.modules.pop(__name__)
        try:
            importlib.import_module(__name__)
        finally:
            sys.modules.setdefault(__name__, ours)


def _activate() -> None:
    if importlib.util.find_spec(_PACKAGE):
        importlib.import_module(_PACKAGE)
        return
    # Another environment's Python gets this package, and none of the packages beside it.
    spec = importlib.machinery.PathFinder.find_spec(
        _PACKAGE, [os.path.dirname(os.path.dirname(_HERE))]
    )
    if not (spec and spec.loader):
        raise ImportError(f"{_PACKAGE} is not installed")
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])


try:
    _run_hidden_sitecustomize()
finally:
    try:
        _activate()
    except Exception as error:  # Python would print a note, and run the job without the fixes.
        problem = f"cannot turn the fixes on in {sys.executable}: {type(error).__name__}: {error}"
        print(f"megatron-ckpt-fix: {problem}", file=sys.stderr, flush=True)
        os._exit(2)  # SystemExit, this early, is reported as a crash of the interpreter.
