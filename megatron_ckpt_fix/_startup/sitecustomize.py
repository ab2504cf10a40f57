"""`megatron-ckpt-fix run` puts this folder on PYTHONPATH, so each new Python starts here.

That includes tools which have nothing to do with Megatron. So this file keeps to the syntax of
Python 2.7, and imports at the top only what the interpreter has loaded anyway.
"""

import os
import sys

_HERE = os.path.dirname(__file__)
_PACKAGE = "megatron_ckpt_fix"
_IS_SUPPORTED = sys.version_info >= (3, 10)


class _FixesAreOff:
    """An import hook that finds nothing, and speaks up if Megatron is imported."""

    def __init__(self, reason):
        # type: (str) -> None
        self._message = (
            "megatron-ckpt-fix: the fixes are off in %s: %s. A resume may fail or drift. Accept "
            "that with MEGATRON_CKPT_FIX_DISABLE=all [fixes]" % (sys.executable, reason)
        )
        self._has_warned = False
        self._module = _this_module  # Python 2 clears the globals of a module that nothing holds.

    def find_spec(self, name, path=None, target=None):
        # type: (str, object, object) -> None
        if name == "megatron":
            caller = sys._getframe(1).f_back
            if caller and caller.f_code.co_name == "find_spec":  # Only asks whether it is there.
                return
            if any(os.path.isdir(os.path.join(str(entry), name)) for entry in sys.path):
                self._speak()
        elif name.startswith("megatron."):
            self._speak()

    find_module = find_spec  # Python 2's name.

    def _speak(self):
        # type: () -> None
        if "all" in _setting("DISABLE").split(","):
            return
        if set(_setting("STRICT").split(",")) & {"1", "true", "yes", "on", "all", "fixes"}:
            raise RuntimeError(self._message + " (an error, since MEGATRON_CKPT_FIX_STRICT is set)")
        rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0"))
        if rank == "0" and sys.stderr and not self._has_warned:
            self._has_warned = True
            sys.stderr.write(self._message + "\n")


def _setting(name):
    # type: (str) -> str
    return "".join(os.environ.get("MEGATRON_CKPT_FIX_" + name, "").lower().split())


def _import_package():
    # type: () -> None
    import importlib.machinery
    import importlib.util

    if importlib.util.find_spec(_PACKAGE):
        importlib.import_module(_PACKAGE)
        return
    # Another environment's Python gets this package, and none of the packages beside it.
    beside = os.path.dirname(os.path.dirname(os.path.realpath(_HERE)))
    spec = importlib.machinery.PathFinder.find_spec(_PACKAGE, [beside])
    if not (spec and spec.loader):
        raise ImportError(_PACKAGE + " is not installed")
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])


def _give_way_to_the_script(imported):
    # type: (set[str]) -> None
    """Its folder is not on the path yet, and may have its own `types.py` or `operator.py`."""
    script = (getattr(sys, "argv", None) or [""])[0]
    folder = os.curdir if script in ("", "-", "-c", "-m") else script
    if os.path.isfile(folder):
        folder = os.path.dirname(os.path.realpath(folder))
    if getattr(sys.flags, "safe_path", False):
        return
    for top in {name.partition(".")[0] for name in imported} & imported - {_PACKAGE}:
        own = os.path.join(folder, top)
        if os.path.isfile(own + ".py") or os.path.isfile(os.path.join(own, "__init__.py")):
            for name in imported:
                if name.partition(".")[0] == top:
                    del sys.modules[name]


def _activate():
    # type: () -> None
    before = set(sys.modules)
    try:
        _import_package()
    except Exception as error:
        reason = "%s: %s" % (type(error).__name__, error)
        if type(error).__name__ == "CheckpointFixError":  # A wrong setting of ours, or strict mode.
            problem = "cannot turn the fixes on in %s: %s" % (sys.executable, reason)
            os.write(2, os.fsencode("megatron-ckpt-fix: %s\n" % problem))
            os._exit(2)  # SystemExit, this early, is reported as a crash of the interpreter.
        sys.modules.pop(_PACKAGE, None)
        sys.meta_path.insert(0, _FixesAreOff(reason))
    _give_way_to_the_script(set(sys.modules) - before)


# Python imports only the first module of this name, so ours steps aside.
sys.path[:] = [entry for entry in sys.path if entry != _HERE]
_this_module = sys.modules.pop(__name__)
if not _IS_SUPPORTED:
    sys.meta_path.insert(0, _FixesAreOff("they need Python 3.10 or later"))
try:
    __import__(__name__)  # If there is no other, `site` expects that ImportError.
finally:
    if _IS_SUPPORTED:
        _activate()
