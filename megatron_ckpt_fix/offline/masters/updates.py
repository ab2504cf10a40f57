"""Retraces the optimizer's last update, which is what stale weights have missed."""

from collections.abc import Sequence

import numpy

from ..reader.arrays import Array
from ..reader.facts import Facts, is_number


def direction(moments: Sequence[Array], facts: Facts) -> Array | None:
    """What the update subtracted, before the learning rate and the weight decay."""
    if len(moments) == 1:
        return moments[0]
    for group in facts.groups:
        settings = [group.get(name) for name in ("betas.0", "betas.1", "eps")] + facts.steps[-1:]
        if len(moments) == 2 and len(settings) == 4 and all(map(is_number, settings)):
            beta1, beta2, eps, step = numpy.array(settings, numpy.float64)
            with numpy.errstate(all="ignore"):
                mean, square = moments[0] / (1 - beta1**step), moments[1] / (1 - beta2**step)
                return numpy.asarray(mean / (numpy.sqrt(square) + eps), numpy.float32)
    return None
