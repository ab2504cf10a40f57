"""A save meets permissions, links and failing disks, on stock and fixed."""

import contextlib
import errno
import gc
import json
import multiprocessing.util
import os
import resource
import stat
import struct
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from expectations import at_least
from support import in_job
from test_saved_folder import new_folder, of_all_ranks, on_rank_0
from unprivileged import OTHER, as_a_user

pytestmark = [pytest.mark.release, pytest.mark.job]
ACL = "system.posix_acl_access"
SHARD = "__1_0.distcp"


def warm_up():
    """Another user may not be able to import what a save needs, or to reach its results queue."""
    import toy

    sockets = Path(multiprocessing.util.get_temp_dir())
    toy.save(folder := new_folder(), toy.OLD, "async")
    toy.save(folder, toy.OLD)
    toy.load(folder)
    for path in (sockets, *sockets.iterdir()):
        path.chmod(0o777)


def as_user(function):
    def run():
        warm_up()
        with as_a_user():
            return function()

    run.__name__ = function.__name__
    return run


def saved():
    import toy

    toy.save(folder := new_folder() / "checkpoint", toy.OLD)
    return folder


def error_in(work):
    try:
        work()
    except BaseException as error:
        return error


def hidden(folder):
    dist.barrier()
    return [name for name in os.listdir(folder) if name.startswith(".ckpt-fix")]


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def is_fixed():
    return not os.environ["MEGATRON_CKPT_FIX_DISABLE"]


@as_user
def the_parent_cannot_be_read():
    import toy

    folder = saved()
    on_rank_0(lambda: folder.parent.chmod(0o311))
    toy.save(folder, toy.NEW)
    on_rank_0(lambda: folder.parent.chmod(0o700))
    return toy.outcome(folder)


def folders_cannot_be_synced():
    import toy

    def fsync(descriptor, real=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EBADF, "not for folders")
        real(descriptor)

    folder = saved()
    with mock.patch("os.fsync", fsync):
        toy.save(folder, toy.NEW)
    return toy.outcome(folder)


@as_user
def a_shard_is_read_only():
    import toy
    from torch.distributed.checkpoint.api import CheckpointException

    folder = saved()
    on_rank_0(lambda: (folder / SHARD).chmod(0o444))
    error = error_in(lambda: toy.save(folder, toy.NEW))
    types = of_all_ranks(isinstance(error, CheckpointException))
    return types, is_fixed() and [toy.outcome(folder), hidden(folder), str(error)]


@as_user
def the_checkpoint_is_read_only():
    import toy

    found = []
    for paths in (Path.iterdir, lambda folder: [folder]) if is_fixed() else ():
        folder = saved()
        on_rank_0(lambda: [path.chmod(0o555) for path in paths(folder)])  # noqa: B023
        error = error_in(lambda: toy.save(folder, toy.NEW))  # noqa: B023
        is_stocks = isinstance(error, PermissionError) and isinstance(error, RuntimeError)
        found += of_all_ranks([is_stocks, error.errno, toy.outcome(folder), hidden(folder)])
        on_rank_0(lambda: folder.chmod(0o755))  # noqa: B023
    return found


@as_user
def the_files_are_private():
    import toy

    folder, staging = saved(), []
    on_rank_0(lambda: [file.chmod(0o600) for file in folder.iterdir()])
    os.umask(0o022)

    def replace(source, target, real=os.replace):
        staging.extend(mode for name, mode in modes(folder).items() if "staging" in name)
        real(source, target)

    with mock.patch("os.replace", replace):
        toy.save(folder, toy.NEW, "async")
    return modes(folder), sorted(set(staging))


def a_shard_has_an_owner_and_an_acl():
    import toy

    folder = saved()
    entries = (1, 6, -1), (2, 4, 4321), (4, 0, -1), (16, 4, -1), (32, 0, -1)  # User 4321 reads.
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    if error := error_in(lambda: os.setxattr(folder / SHARD, ACL, acl)):
        return f"skip: {error}"
    if os.geteuid() == 0:
        os.chown(folder / SHARD, OTHER, OTHER)
    before = (folder / SHARD).stat()[4:6]
    toy.save(folder, toy.NEW)
    return os.getxattr(folder / SHARD, ACL) == acl, (folder / SHARD).stat()[4:6] == before


def a_shard_is_another_users():
    import toy

    if os.geteuid():
        return "skip: only root can give a file away"
    warm_up()
    with as_a_user():
        folder = saved()
    on_rank_0(lambda: (os.chown(folder / SHARD, OTHER, OTHER), (folder / SHARD).chmod(0o666)))
    with as_a_user():
        toy.save(folder, toy.NEW)
        return toy.outcome(folder), (folder / SHARD).stat().st_uid


def a_shard_is_a_link():
    import toy

    folder = saved()
    far = folder.parent / "on another disk"
    on_rank_0(lambda: (folder / SHARD).symlink_to((folder / SHARD).rename(far)))
    toy.save(folder, toy.NEW)
    return toy.outcome(folder), (folder / SHARD).is_symlink()


def old_files_cannot_be_removed():
    import toy

    def unlink(path, real=Path.unlink, **options):
        if path.name == "__7_0.distcp":
            raise OSError(errno.EBUSY, "busy")
        real(path, **options)

    folder = saved()
    on_rank_0((folder / "__7_0.distcp").touch)
    with mock.patch.object(Path, "unlink", unlink):
        toy.save(folder, toy.NEW)
    return toy.outcome(folder)


def the_old_journal_is_damaged():
    import toy

    from megatron_ckpt_fix.runtime.disk.journal import _KEY

    found = []
    for text in (f'{{"{_KEY}": 1}}', "[" * 200_000):
        folder = saved()
        on_rank_0(lambda: (folder / "metadata.json").write_text(text))  # noqa: B023
        toy.save(folder, toy.NEW)
        found.append(toy.outcome(folder))
    return found


@contextlib.contextmanager
def disk_holding(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failing(name):
    module = "megatron.core.dist_checkpointing.serialization"
    return mock.patch(f"{module}.{name}", side_effect=OSError("failed"))


MISHAPS = {
    "validation": lambda: failing("save_preprocess"),
    "first write": lambda: disk_holding(100),
    "shards": lambda: disk_holding(100_000),
    "config": lambda: failing("save_config"),
    "commit": lambda: mock.patch("os.replace", side_effect=OSError("failed")),
}


def saves_fail():
    import toy

    if not is_fixed():  # Stock would hang.
        return None
    folder, found = saved(), {}
    for name, mishap in MISHAPS.items():
        for mode in ("sync", "async"):
            with mishap():
                error = error_in(lambda: toy.save(folder, toy.NEW, mode))  # noqa: B023
            found[f"{name} {mode}"] = [all(of_all_ranks(bool(error))), hidden(folder)]
            dist.barrier()
    return found, toy.outcome(folder)


class Unknown:
    pass


def strict_mode_refuses():
    import toy

    folder = saved()
    with mock.patch.dict(os.environ, MEGATRON_CKPT_FIX_STRICT="1"):
        refused = bool(error_in(lambda: toy.save(folder, toy.NEW, extra={"extra": Unknown()})))
    gc.collect()
    return refused, hidden(folder)


def reported():
    import toy

    folder, file = new_folder(), Path(new_folder(), "report.jsonl")
    file.parent.mkdir(exist_ok=True)
    with mock.patch.dict(os.environ, MEGATRON_CKPT_FIX_REPORT=str(file)):
        toy.save(folder, toy.OLD)
        toy.load(folder)
        toy.save(folder, toy.NEW, "async")
        toy.error_of(lambda: toy.load(file.parent))
    dist.barrier()
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    return [
        (each["event"], each.get("asynchronous"), each["path"] == str(folder))
        for each in lines
        if each["event"] in ("save", "load")
    ]


@pytest.fixture(scope="module")
def seen(resiliency):
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own folders shut other users out.
        os.chmod(scratch, 0o777)
        with in_job(__name__, ranks=2, path=resiliency, SCRATCH=scratch) as jobs:
            yield jobs


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("the_parent_cannot_be_read", "new"),
        ("folders_cannot_be_synced", "new"),
        ("a_shard_has_an_owner_and_an_acl", [True, True]),
        ("a_shard_is_another_users", ["new", OTHER]),
        ("a_shard_is_a_link", ["new", True]),
        ("old_files_cannot_be_removed", "new"),
        ("the_old_journal_is_damaged", ["new", "new"]),
    ],
)
def test_it_goes_as_on_stock(seen, case, expected):
    if str(seen[case][0]).startswith("skip"):
        pytest.skip(seen[case][0])
    assert seen[case] == (expected, expected)


def test_a_read_only_shard_raises_stocks_type_and_nothing_changes(seen, release):
    stock, (fixed, (outcome, left, message)) = seen["a_shard_is_read_only"]
    assert fixed == [True, True]
    # Before 0.14.0 only the rank that cannot write raises, and the others wait for it.
    assert stock[0] == fixed if at_least(release, "0.14.0") else isinstance(stock, str)
    assert (outcome, left) == ("old", [])
    assert SHARD in message and "MEGATRON_CKPT_FIX_DISABLE=save-overwrites-in-place" in message


def test_read_only_files_and_folders_are_refused_on_every_rank(seen):
    assert seen["the_checkpoint_is_read_only"][1] == [[True, errno.EACCES, "old", []]] * 4


def test_private_files_stay_private(seen):
    (stock, _), (fixed, staging) = seen["the_files_are_private"]
    assert stock[SHARD] == 0o600
    assert fixed == stock | {"ckpt_fix.json": 0o600, "ckpt_ancestry.json": 0o600}
    assert staging == [0o700]


def test_a_failed_save_leaves_nothing_behind(seen):
    found, outcome = seen["saves_fail"][1]
    assert found == dict.fromkeys(found, [True, []])  # noqa: RUF024
    assert (len(found), outcome) == (10, "old")
    assert seen["strict_mode_refuses"][1] == [True, []]


def test_each_save_and_load_that_succeeds_is_reported_once(seen):
    expected = [["save", False, True], ["load", None, True], ["save", True, True]]
    assert seen["reported"] == ([], expected)
