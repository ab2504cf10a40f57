"""Writes the maps with a save. The rank that saves a shard's settings saves its map too."""

from typing import Any

from ...disk import layout_map
from ...paths import AnyPath
from ..sealing import attach
from .live_maps import is_main, map_of, parts_in


def attach_maps(state: Any, checkpoint: AnyPath) -> None:
    maps = (map_of(part) for part in parts_in(state) if is_main(part["optimizer"]))
    attach(checkpoint, {layout_map.file_name(m.shard): layout_map.encode(m) for m in maps if m})
