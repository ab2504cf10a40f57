"""The `chained_N.` in front of an optimizer's keys, which depends on the length of its chain."""

import re
from collections import defaultdict
from typing import Any

from ..collectives import all_reduce_flags
from ..trees import OF_MEGATRON, leaves
from .chains import FORMAT, State, chains_in, dict_at, parts_in

_PREFIX = re.compile(r"(?<!\w)(?:chained_\d+\.)+(?=optimizer\.)")
_BY_PARAMETER = "optimizer.state."  # Such a key names its parameter, so it needs no prefix.
_GATHERED = "dp_zero_gather_scatter"
_IDLE = "ckpt_fix_is_idle"


def all_reduce_prefixes(state: State) -> None:
    """Before a save: stages that share a tensor must give it one name."""
    entries = [each for chain in chains_in(state).values() for each in _by_parameter(chain)]
    prefixed = [bool(_PREFIX.search(entry.key)) for entry in entries]
    if all(all_reduce_flags(any(prefixed), bool(entries) and not any(prefixed))):
        for entry in entries:
            entry.key = _bare(entry.key)


def mark_if_idle(distributed: Any, state: State) -> None:
    """Releases up to 0.13 have no optimizer where later ones have one without parameters."""
    if state[FORMAT] == _GATHERED and not distributed.buffers:
        for entry in _entries(state):
            setattr(entry, _IDLE, True)


def use_stored_prefixes(template: State, own: State, common: State, folder: object) -> None:
    """Before a load. `own` is the state that this rank keeps in place of a saved one."""
    from megatron.core.dist_checkpointing.serialization import load_sharded_metadata

    chains = {
        path: chain
        for path, chain in chains_in(template).items()
        if _may_differ(chain, dict_at(common, path), common)
    }
    if not chains:
        return
    spellings = defaultdict(set)
    for entry in load_sharded_metadata(str(folder)).values():
        spellings[_bare(entry.key)].add(entry.key)

    def is_stored(entry: Any) -> bool:
        return entry.key in spellings[_bare(entry.key)]

    for path, chain in chains.items():
        for entry in _by_parameter(chain):
            if len(stored := spellings[_bare(entry.key)]) == 1:
                (entry.key,) = stored
        parts = parts_in(chain)
        idle = [place for place, part in parts.items() if _is_idle(part)]
        if not idle or any(map(is_stored, _entries(chain))):
            continue
        busy = [part for place, part in parts.items() if place not in idle]
        if len(busy) <= 1:
            for entry in _entries(busy):
                entry.key = _bare(entry.key)
            for place in idle:
                _keep_own(parts[place], own, path + place)


def _may_differ(chain: State, saved: State, common: State) -> bool:
    """Spares most loads a further read of the index."""
    parts = parts_in(chain).values()
    if not saved or any(map(_is_idle, parts)):
        return bool(saved)
    keys = [entry.key for entry in _by_parameter(chain)]
    if any(map(_PREFIX.search, keys)):
        return True
    if not keys or (common.get("content_metadata") or {}).get("chained_optim_avoid_prefix"):
        return False
    return len(parts_in(saved)) > 1 or any("experts" in key for key in keys)


def _keep_own(part: State, own: Any, path: tuple[Any, ...]) -> None:
    for key in path:
        own = own.setdefault(key, {})
    own.pop("param_state", None)
    part.pop("param_state", None)
    own.update({name: part.pop(name).data for name in list(part) if name != FORMAT})


def _is_idle(part: State) -> bool:
    return hasattr(part.get("optimizer"), _IDLE)


def _by_parameter(state: Any) -> list[Any]:
    return [entry for entry in _entries(state) if _BY_PARAMETER in entry.key]


def _entries(state: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(state, OF_MEGATRON) if hasattr(leaf, "replica_id")]


def _bare(key: str) -> str:
    return _PREFIX.sub("", key)
