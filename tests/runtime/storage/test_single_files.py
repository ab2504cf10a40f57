"""What stands in for `torch.load` takes what that takes, raises its types, and harms no tensor."""

import argparse
import fractions
import io
import pickle
import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.runtime.storage import destinations, read_ahead
from megatron_ckpt_fix.runtime.storage.load import CheckedReader
from megatron_ckpt_fix.runtime.storage.safe_pickle.unpickling import (
    load_pickle,
    names_in_extra_state,
)
from megatron_ckpt_fix.runtime.storage.single_files import (
    read_plan_cache,
    read_torch_file,
    read_train_state_file,
)
from tools.synthetic import write

BASE = torch.arange(12.0)
STATE = {"whole": BASE, "view": BASE[4:].view(2, 4).t(), "empty": torch.ones(0), "step": 7}
STATE |= {"half": BASE.bfloat16(), "args": argparse.Namespace(lr=0.5)}
WAY_BACK = "MEGATRON_CKPT_FIX_DISABLE=legacy-files-read-unchecked"
either_format = pytest.mark.parametrize("is_zip", [True, False])


def saved(value, is_zip=True, **options):
    torch.save(value, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip, **options)
    return file.getvalue()


def read(content, folder, **options):
    (folder / "file.pt").write_bytes(content)
    return read_torch_file(folder / "file.pt", **options)


@either_format
@pytest.mark.parametrize("protocol", [2, 4])
def test_paths_and_open_files_load(is_zip, protocol, tmp_path):
    content = saved(STATE, is_zip, pickle_protocol=protocol)
    (file := io.BytesIO(b"other" + content)).seek(5)
    for state in (read(content, tmp_path), read_torch_file(file, to_cpu=False)):
        assert repr(state) == repr(STATE) and state["view"].stride() == (1, 4)
        assert state["view"].untyped_storage().data_ptr() == state["whole"].data_ptr()
    assert not file.closed


def test_a_zip_that_another_tool_compressed_loads(tmp_path):
    source, file = zipfile.ZipFile(io.BytesIO(saved(BASE))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in source.namelist():
            packed.writestr(name, source.read(name))
    assert torch.load(io.BytesIO(file.getvalue())).equal(BASE)
    assert read(file.getvalue(), tmp_path).equal(BASE)


@either_format
def test_both_formats_are_restricted_alike(is_zip, tmp_path):
    share = fractions.Fraction(1, 3)
    payload = torch.frombuffer(bytearray(pickle.dumps(share)), dtype=torch.uint8)
    for state in ({"optimizer": share}, {"model": {"a._extra_state": payload}}):
        with pytest.raises(pickle.UnpicklingError, match=f"{WAY_BACK}.*=fractions.Fraction$"):
            read(saved(state, is_zip), tmp_path)
    content = saved({"args": share}, is_zip)
    assert "placeholder" in repr(read(content, tmp_path)["args"])
    with pytest.raises(CheckpointFixError, match=r"DISABLE=train-state-read-unchecked.*Fraction$"):
        read_train_state_file(tmp_path / "file.pt")


@either_format
@pytest.mark.parametrize("state", [STATE, torch.ones(0)])
def test_a_file_that_is_cut_anywhere_is_called_damaged(is_zip, state, tmp_path):
    content = saved(state, is_zip)
    for size in range(0, len(content), 7):
        with pytest.raises(CheckpointFixError, match=rf"file\.pt is damaged.*{WAY_BACK}") as caught:
            read(content[:size], tmp_path)
        assert isinstance(caught.value, EOFError) and isinstance(caught.value, pickle.PickleError)


def test_no_flipped_bit_gets_a_zip_past_its_checks():
    content = saved(BASE)
    for at in range(0, len(content) * 8, 3):
        spoiled = bytearray(content)
        spoiled[at // 8] ^= 1 << at % 8
        try:
            assert read_torch_file(io.BytesIO(spoiled)).equal(BASE)
        except CheckpointFixError as error:
            assert WAY_BACK in str(error)


def test_the_errors_of_the_file_system_are_stocks(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.pt is missing") as caught:
        read_torch_file(tmp_path / "absent.pt")
    assert isinstance(caught.value, CheckpointFixError)
    assert (caught.value.errno, caught.value.filename) == (2, str(tmp_path / "absent.pt"))
    with pytest.raises(IsADirectoryError):
        read_torch_file(tmp_path)


@pytest.mark.parametrize("content", [b"", b"\x80\2]q", b"\xff", b"K\1)R.", b"\x80\2h\7."])
def test_a_garbled_pickle_gets_one_clear_error(content):
    with pytest.raises(pickle.UnpicklingError, match=r"is damaged.*DISABLE=plan-cache-read"):
        read_plan_cache(io.BytesIO(content))


def test_so_does_one_that_is_nested_too_deeply(tmp_path):
    with pytest.raises(CheckpointFixError, match=r"^file is damaged, or .* nested too deeply$"):
        load_pickle(b"]" * 5000 + b"cunknown\nName\n" + b"a" * 5000 + b".", "file")
    state = {"model": {}}
    state["model"]["again"] = state
    assert list(read(saved(state), tmp_path)) == ["model"]


@either_format
def test_a_loaded_tensor_can_be_freed(is_zip, tmp_path):
    assert read(saved(BASE, is_zip), tmp_path).untyped_storage().resize_(0).nbytes() == 0


@pytest.mark.parametrize("smallest", [1, 1 << 20])
def test_so_can_one_that_was_read_into_or_searched(smallest, tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "SMALLEST", smallest)
    monkeypatch.setattr(read_ahead, "MOST_BYTES", 0)
    target, reader = torch.zeros(12), CheckedReader(write(tmp_path / "a", {"w": BASE}))
    dcp.load({"w": target}, storage_reader=reader, no_dist=True)
    assert target.equal(BASE) and not names_in_extra_state([target, target[::2]])
    assert target.untyped_storage().resize_(0).nbytes() == 0
