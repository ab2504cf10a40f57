"""`ckpt_fix.json`: which files belong to this save.

Stock Megatron may save over the folder and leave the sidecar behind. It then also rewrites
the index, and metadata.json without the line end that we add. So the sidecar counts while
either is still ours.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import Damaged, PerhapsNewer, require_version
from ..paths import CONFIG, INDEX, SIDECAR, is_layout_map
from . import index_file, remembered
from .crc import crc32
from .durable import replacing
from .pytorch_format import WEIGHTS, safetensors_header
from .torch_zip import archives

_VERSION = 1
Entry = dict[str, Any]


class Sidecar:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        path = folder / SIDECAR
        try:
            found = json.loads(path.read_bytes())
            require_version(found["version"], _VERSION, path, PerhapsNewer)
            self.files: dict[str, Entry] = found["files"]
            self.checksum = _checksum(self.files)
            if found["crc32"] != self.checksum:
                raise ValueError("it fails its CRC-32")
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(
                f"{path} is damaged ({error!r}). It holds only checksums, so you may remove it"
            ) from None

    def digests(self, name: str, size: int) -> set[int]:
        """Those of the file's items, if it has the size that was saved."""
        if name not in self.files:
            raise self.foreign(name)
        saved, text = self.files[name]["size"], self.files[name]["digests"]
        if size != saved:
            raise Damaged(
                f"{self._folder / name} is truncated or from another save: it has {size:,} bytes, "
                f"and {SIDECAR} records {saved:,}"
            )
        return {int(text[at : at + 8], 16) for at in range(0, len(text), 8)}

    def check(self, name: str, content: bytes) -> None:
        self.check_crc(name, len(content), crc32(content))

    def check_crc(self, name: str, size: int, crc: int) -> None:
        if crc not in self.digests(name, size):
            raise self.foreign(name)

    def check_file(self, name: str) -> None:
        if self.files.get(name) != describe(self._folder / name):
            raise self.foreign(name)

    def foreign(self, name: str) -> Damaged:
        return Damaged(
            f"{self._folder / name} is damaged or from another save: it is not the file that "
            f"{SIDECAR} records. If you changed it on purpose, remove {SIDECAR}"
        )


def current(folder: Path) -> Sidecar | None:
    if not (folder / SIDECAR).exists():
        return None
    found, index = remembered.recall(folder / SIDECAR, lambda: Sidecar(folder)), folder / INDEX
    is_ours = is_expected(folder) or (index.exists() and found.files.get(INDEX) == describe(index))
    return found if is_ours else None


def with_line_end(config: bytes) -> bytes:
    return config.rstrip() + b"\n"


def is_expected(folder: Path) -> bool:
    return (remembered.config(folder) or b"").endswith(b"\n")


def describe(path: Path) -> Entry:
    """Of a shard, this reads only each item's directory."""
    if path.name == INDEX:
        found = index_file.summary(path)
        return _entry(found.size, [found.crc])
    size = path.stat().st_size
    if path.name == CONFIG or is_layout_map(path.name):
        return _entry(size, [crc32(path.read_bytes())])
    with open(path, "rb", buffering=0) as file:
        if path.name == WEIGHTS:  # Its header holds each tensor's CRC.
            return _entry(size, [crc32(safetensors_header(file))])
        return _entry(size, [archive.digest for archive in archives(file, size)])


def write(folder: Path, files: dict[str, Entry]) -> None:
    config = with_line_end((folder / CONFIG).read_bytes())
    files = files | {CONFIG: _entry(len(config), [crc32(config)])}
    text = json.dumps({"version": _VERSION, "crc32": _checksum(files), "files": files}, indent=1)
    for name, content in ((SIDECAR, text.encode()), (CONFIG, config)):
        with replacing(folder / name, follow_link=False) as temporary:
            Path(temporary).write_bytes(content)


def _entry(size: int, digests: Iterable[int]) -> Entry:
    return {"size": size, "digests": "".join(f"{digest:08x}" for digest in digests)}


def _checksum(files: dict[str, Entry]) -> int:
    return crc32(json.dumps(files, sort_keys=True).encode())
