"""The ways in which the requeue campaign damages a checkpoint or a tracker."""

import re
import shutil
import struct


def _shard(folder, random):
    return random.choice(sorted(each for each in folder.glob("*.distcp") if each.stat().st_size))


def flip_a_byte(folder, random):
    """In a tensor, since a flip in a zip's padding harms nothing."""
    file = _shard(folder, random)
    content = bytearray(file.read_bytes())
    starts = []
    for header in re.finditer(rb"PK\x03\x04.{22}(.{4})\w+/data/0", content, re.DOTALL):
        start = header.start() + 30 + sum(struct.unpack("<HH", header[1]))
        if content.find(b"PK\x07\x08", start) - start >= 1024:
            starts.append(start)
    content[random.choice(starts) + random.randrange(1024)] ^= 1 << random.randrange(8)
    file.write_bytes(content)
    return file.name


def truncate(folder, random):
    file = random.choice([_shard(folder, random), *_small_files(folder)])
    content = file.read_bytes()
    file.write_bytes(content[: random.choice([0, random.randrange(len(content) - 2)])])
    return file.name


def remove_a_file(folder, random):
    file = random.choice([_shard(folder, random), *_small_files(folder)])
    file.unlink()
    return file.name


def garble_the_index(folder, random):
    content = bytearray((folder / ".metadata").read_bytes())
    start = random.choice([0, random.randrange(len(content) - 64)])
    content[start : start + 64] = random.randbytes(64)
    (folder / ".metadata").write_bytes(content)
    return f"at byte {start}"


def remove_the_folder(folder, random):
    shutil.rmtree(folder)
    return ""


def _small_files(folder):
    names = ".metadata", "metadata.json", "common.pt", "train_state.pt"
    return [folder / name for name in names if (folder / name).exists()]


OF_CHECKPOINTS = (
    *[flip_a_byte] * 3,  # Only this is found as late as while the tensors are read.
    truncate,
    remove_a_file,
    garble_the_index,
    remove_the_folder,
)
OF_TRACKERS = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "garbled": lambda file: file.write_bytes(b"\0\xfe" + file.read_bytes()[:40]),
}
