"""What in_loop.py can do to a run: spoil its checkpoint first, cut it off, or watch its syncs."""

import builtins
import fractions
import os
import shutil
import zipfile
from pathlib import Path

import torch


def spoil(source, copy, changes):
    """A change is the file's new text, None to remove it, or the name of a kind of damage."""
    shutil.copytree(source, copy)
    for pattern, change in changes.items():
        for file in Path(copy).glob(pattern):
            if change is None:
                file.unlink()
            elif change == "flip":
                _flip_a_tensor(file)
            elif change == "marker":
                torch.save({"step": fractions.Fraction(1, 2)}, file)
            else:
                file.write_bytes(change.encode())


def die_on_second_write(name):
    """Just after the file has been opened, and so truncated."""
    real_open, folders = builtins.open, []

    def dying_open(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if "w" in mode and str(path).endswith(name):
            folders.append(Path(path).parent)
            is_rewrite = len(folders) == 2 and folders[0] == folders[1] and "iter_" in str(path)
            if len(folders) > 1 and not is_rewrite:
                os._exit(9)
        return file

    builtins.open = dying_open


def watch_syncs():
    """Gives a list that gains, as each tracker is replaced, the files that are not durable."""
    fsync, replace, synced, found = os.fsync, os.replace, set(), []

    def identity(stat):
        return stat.st_ino, stat.st_mtime_ns

    def watched_fsync(descriptor):
        synced.add(identity(os.fstat(descriptor)))
        fsync(descriptor)

    def watched_replace(source, target):
        if Path(target).name.startswith("latest_"):
            files = [Path(source), *max(Path(target).parent.glob("iter_*")).glob("**/*")]
            found.append([file.name for file in files if identity(file.stat()) not in synced])
        replace(source, target)

    os.fsync, os.replace = watched_fsync, watched_replace
    return found


def _flip_a_tensor(file):
    content = bytearray(file.read_bytes())
    with zipfile.ZipFile(file) as archive:
        record = next(each for each in archive.infolist() if "/data/" in each.filename)
    lengths = content[record.header_offset + 26 : record.header_offset + 30]
    skip = int.from_bytes(lengths[:2], "little") + int.from_bytes(lengths[2:], "little")
    content[record.header_offset + 30 + skip] ^= 1
    file.write_bytes(content)
