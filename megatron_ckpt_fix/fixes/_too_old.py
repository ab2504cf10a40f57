"""How to tell a Megatron that is older than any that the fixes have been tried on."""

from ..engine.fix import Marker, Place, TooOld
from ._places import SERIALIZATION, TORCH_STRATEGY

TOO_OLD = TooOld(
    signs=(
        Marker.lacks(Place(SERIALIZATION, "load_content_metadata")),
        Marker.lacks(Place(TORCH_STRATEGY, "_get_filesystem_reader")),
    ),
    reason="this Megatron is older than 0.13.1, the oldest release that the fixes support",
)
