"""The plain optimizer's empty lists and dicts, which a checkpoint drops or takes from rank 0."""

from .chains import FORMAT, MASTERS, State, chains_in, dict_at, inner_state, parts_in


class EmptyGroups:
    """Made before a load from its template, and finished with what was loaded."""

    def __init__(self, common: State, template: State) -> None:
        self._sizes = {}
        for path, chain in chains_in(template).items():
            for place, part in parts_in(chain).items():
                saved = dict_at(common, path + place)
                if FORMAT in part or not inner_state(saved):
                    continue
                inner_state(saved).setdefault("state", {})
                masters, stored = part.get(MASTERS), saved.get(MASTERS, [])
                # The layer-wise optimizer has a dict here, and sees to this itself.
                if isinstance(masters, list) and isinstance(stored, list) and not any(stored):
                    saved.pop(MASTERS, None)
                    self._sizes[path + place] = list(map(len, masters))

    def put_back(self, loaded: State) -> None:
        """The master weights are paired with their groups by position."""
        for path, sizes in self._sizes.items():
            part = dict_at(loaded, path)
            masters = part.get(MASTERS, [])
            if len(masters) == sum(map(bool, sizes)):
                filled = iter(masters)
                part[MASTERS] = [next(filled) if size else [] for size in sizes]
