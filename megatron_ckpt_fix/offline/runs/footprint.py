"""What a folder holds by its names, sizes and times alone, and where links lead."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...runtime.disk.permissions import is_read_only
from ...runtime.paths import INDEX, TEMPORARY

_MOST_HOPS = 40  # As in Linux.


@dataclass
class Footprint:
    size: int = 0  # Of its files. What a link inside it points to does not count.
    index_size: int = 0
    entries: int = 0
    changed: float = 0.0  # The latest time of anything in it.
    is_removable: bool = True  # Not if a folder is read-only, unreadable or another file system.
    links: list[Path] = field(default_factory=list, compare=False)
    temporary: list[Path] = field(default_factory=list, compare=False)  # Ours, as for staging.
    unreadable: list[Path] = field(default_factory=list, compare=False)


def footprint_of(top: Path) -> Footprint:
    """Follows no link but `top` itself. A job may add and delete files meanwhile."""
    found, waiting = Footprint(), [(top, top.parent)]
    while waiting:
        path, parent = waiting.pop()
        try:
            status = path.stat() if path == top else path.lstat()
            found.entries += 1
            found.changed = max(found.changed, status.st_mtime)
            if path.name.startswith(TEMPORARY) and not parent.name.startswith(TEMPORARY):
                found.temporary.append(path)
            if stat.S_ISLNK(status.st_mode):
                found.links.append(path)
            elif stat.S_ISDIR(status.st_mode):
                if is_read_only(path) or status.st_dev != parent.stat().st_dev:
                    found.is_removable = False
                waiting.extend((each, path) for each in path.iterdir())
            else:
                found.size += status.st_size
                found.index_size += status.st_size * (path.name == INDEX)
        except FileNotFoundError:
            pass
        except OSError:
            found.is_removable = False
            found.unreadable.append(path)
    return found


def places_behind(link: Path) -> Iterator[Path]:
    """Each place that the link needs: its target, and every folder and link on the way there."""
    here, ahead, hops = Path(os.path.realpath(link.parent)), [link.name], 0
    while ahead and hops <= _MOST_HOPS:
        name = ahead.pop()
        place = here.parent if name == ".." else here / name  # "/" starts again at the top.
        if hops:
            yield place
        if os.path.islink(place):
            ahead.extend(reversed(place.readlink().parts))
            hops += 1
        else:
            here = place
