"""The archives that are written without `torch.save`, beside those that it writes."""

import contextlib
import functools
import io
import zipfile
from unittest import mock

import pytest
import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint._extension import StreamTransformExtension

from megatron_ckpt_fix.runtime.disk import zip_writer
from megatron_ckpt_fix.runtime.disk.torch_zip import whole_archive
from megatron_ckpt_fix.runtime.storage.speed.direct_writes import DirectWriter, direct_if_torchs

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

DTYPES = "float32 bfloat16 float16 int16 bool complex64 uint16 float8_e4m3fn"


def random(*shape):
    return 50 * torch.rand(shape)


def plain():
    """Two of each kind, which share all but their bytes and their CRC."""
    state = {f"{d}{n}": random(5, 7).to(getattr(torch, d)) for d in DTYPES.split() for n in "ab"}
    return state | {
        "scalar": torch.tensor(3),
        "large": random(300, 1000),
        "view": random(100)[10:90],  # torch's writer copies it first.
        "row": random(1, 6),
        "row with other strides": random(6, 1).T,
    }


def written(folder, state, writer=DirectWriter, **options):
    """Each tensor's archive, and how many of them `torch.save` wrote."""
    with mock.patch("torch._C.PyTorchFileWriter", wraps=torch._C.PyTorchFileWriter) as theirs:
        checkpoint.save(state, storage_writer=writer(folder, **options), no_dist=True)
    index = checkpoint.FileSystemReader(folder).read_metadata()
    return {
        key.fqn: (folder / at.relative_path).read_bytes()[at.offset :][: at.length]
        for key, at in index.storage_data.items()
    }, theirs.call_count


def records(content):
    """The standard library checks each CRC."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return [archive.read(f"archive/{name}") for name in ("data.pkl", "byteorder", "data/0")]


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.stride(), bytes(tensor.clone().untyped_storage())


@pytest.mark.parametrize(("threads", "is_wide"), [(1, False), (3, False), (1, True)])
def test_plain_tensors_get_the_records_that_torch_gives(tmp_path, monkeypatch, threads, is_wide):
    monkeypatch.setattr(zip_writer, "_WIDE", 100 if is_wide else zip_writer._WIDE)
    state = plain()
    theirs, their_count = written(tmp_path / "theirs", state, filesystem.FileSystemWriter)
    ours, count = written(tmp_path / "ours", state, thread_count=threads)
    assert (their_count, count) == (len(state), 0)
    for key, content in ours.items():
        assert records(content) == records(theirs[key]), key
        assert bits(torch.load(io.BytesIO(content), weights_only=True)) == bits(state[key]), key
        archive = whole_archive(io.BytesIO(content))
        archive.verify()
        assert (archive.start, archive.position_of("data/0") % 64) == (0, 0)


def test_other_tensors_are_left_to_torch(tmp_path):
    state = {
        "empty": torch.ones(0, 4),
        "turned": random(6, 9).T,
        "conjugate": torch.rand(4, dtype=torch.complex64).conj(),
        "subclass": random(4).as_subclass(Marked),
        "object": {1, 2},
    }
    theirs, _ = written(tmp_path / "theirs", state, filesystem.FileSystemWriter)
    assert written(tmp_path / "ours", state)[0] == theirs


class Marked(torch.Tensor):
    pass


def test_the_storage_can_still_be_freed_as_offloading_does(tmp_path):
    state = {"weight": random(4)}
    written(tmp_path, state)
    assert state["weight"].untyped_storage().resize_(0).nbytes() == 0


def test_a_file_is_whole_when_it_is_synced(tmp_path):
    sizes = []
    with mock.patch("os.fsync", lambda file: sizes.append(filesystem.os.fstat(file).st_size)):
        archives, _ = written(tmp_path, {"small": random(4)})
    assert sizes[0] == len(archives["small"])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch, "save"),
        (filesystem, "_write_item"),
        (filesystem, "_write_files_from_queue"),
        (filesystem._FileSystemWriter, "_write_data"),
        (filesystem._StorageWriterTransforms, "transform_save_stream"),
    ],
)
def test_it_stands_back_where_a_framework_has_replaced_a_step(tmp_path, monkeypatch, owner, name):
    stock, calls = getattr(owner, name), []

    @functools.wraps(stock)
    def replacement(*arguments, **options):
        calls.append(name)
        return stock(*arguments, **options)

    monkeypatch.setattr(owner, name, replacement)
    assert written(tmp_path, {"weight": random(4)})[1] == len(calls) == 1


def test_a_frameworks_writer_is_kept():
    class Theirs(filesystem.FileSystemWriter):
        pass

    assert direct_if_torchs(Theirs) is Theirs
    assert direct_if_torchs(filesystem.FileSystemWriter) is DirectWriter


class Unchanged(StreamTransformExtension):
    registry_name = get_descriptor = from_descriptor = staticmethod(lambda *_: "unchanged")
    transform_to = transform_from = staticmethod(lambda stream: stream)


@pytest.mark.parametrize("choice", ["no CRC", "alignment", "extension"])
def test_torchs_own_settings_are_obeyed(tmp_path, choice):
    from torch.utils.serialization import config

    settings = {"no CRC": ("save.compute_crc32", False), "alignment": ("save.storage_alignment", 8)}
    options = {"_extensions": [Unchanged()]} if choice == "extension" else {}
    with config.patch(*settings[choice]) if choice in settings else contextlib.nullcontext():
        assert written(tmp_path, {"weight": random(4)}, **options)[1] == 1
