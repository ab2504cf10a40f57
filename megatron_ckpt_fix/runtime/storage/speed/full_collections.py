"""Spares a save or a load the searches of Python's garbage collector through all of the job."""

import gc

# Collections of the middle generation for each full one, where Python has 10. It is finite, so that
# even a holder that is caught in a cycle is found in the end.
_RARELY = 5000


class FullCollectionsPostponed:
    """While it lives, which in a local variable is until the function ends.

    Young garbage is still collected, so cycles that hold a tensor for a moment do not pile up.
    """

    def __init__(self) -> None:
        young, middle, self._usual = gc.get_threshold()
        if 0 < self._usual < _RARELY:
            gc.set_threshold(young, middle, _RARELY)

    def __del__(self) -> None:
        young, middle, oldest = gc.get_threshold()
        if oldest == _RARELY:  # Else the job has chosen its own meanwhile.
            gc.set_threshold(young, middle, self._usual)
