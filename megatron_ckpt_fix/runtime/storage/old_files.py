"""The files that a save will replace. Stock writes into them, and we must come to the same."""

import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from ..disk import permissions
from ..paths import CONFIG, INDEX, is_sidecar, storage_client


class OldFiles:
    """`like_megatron` is false for a save that has no counterpart on stock."""

    def __init__(self, folder: Path, like_megatron: bool) -> None:
        self._folder, self._like_megatron = folder, like_megatron

    def can_be_replaced(self, names: Iterable[str]) -> bool:
        """If not, they have to be written into."""
        folder = self._folder
        writable = [
            n for n in self._written_into(names) if not permissions.is_read_only(folder / n)
        ]
        return not self._like_megatron or permissions.are_replaceable(folder, writable)

    def require_writable(self, names: Iterable[str]) -> None:
        """A rename would replace a file that has been protected from just that."""
        for name in sorted(self._written_into(names)):
            if not is_sidecar(name) and permissions.is_read_only(path := self._folder / name):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    def mode_to_hide(self, names: Iterable[str]) -> int:
        return permissions.mode_to_hide(self._folder / name for name in self._written_into(names))

    def hide(self, staging: Path, names: Iterable[str]) -> None:
        """Shuts out those who may not read one of these files. Several ranks may do so at once."""
        mode = stat.S_IMODE(staging.stat().st_mode)
        if mode & (stat.S_IRWXG | stat.S_IRWXO) & ~self.mode_to_hide(names):
            permissions.make_private(staging)

    def pass_on_permissions(self, staging: Path, names: Iterable[str]) -> None:
        self.require_writable(names := self._written_into(names))
        for name in names:
            # Stock has no sidecars, so nobody will have thought of theirs.
            like = CONFIG if is_sidecar(name) else name
            permissions.pass_on(self._folder / like, staging / name)

    def _written_into(self, names: Iterable[str]) -> list[str]:
        """Stock renames the index into place, and multi-storage-client every file."""
        if not self._like_megatron:
            return list(names)
        return [] if storage_client() else [name for name in names if name != INDEX]
