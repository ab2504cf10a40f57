"""The parts of a load, without Megatron: its threads, the index's checks and its errors."""

import errno
import itertools
import json
import os
import pickle
import shutil
import threading
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from plain_jobs import on_ranks
from support import TESTS

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.offline.reader.files import read_manifest
from megatron_ckpt_fix.runtime import collectives
from megatron_ckpt_fix.runtime.disk.checked_files import CheckedFile, check_config
from megatron_ckpt_fix.runtime.disk.torch_zip import Archive
from megatron_ckpt_fix.runtime.errors import Damaged, typed_like
from megatron_ckpt_fix.runtime.storage import destinations, read_ahead, tensor_reader
from megatron_ckpt_fix.runtime.storage.indexed_folder import IndexedFolder
from megatron_ckpt_fix.runtime.storage.last_good import refuse_unfinished
from megatron_ckpt_fix.runtime.storage.load import CheckedReader, refusals_shared
from megatron_ckpt_fix.runtime.storage.trackers import read_tracker, warn_of_fresh_start
from tools.synthetic import Piece, Sharded, cut, write

STATE = {f"w{n}": torch.full((5000 if n == 7 else 500,), float(n)) for n in range(40)}
LINE = torch.arange(8.0)


def load(folder, like, planner=None):
    state = {key: torch.full_like(value, -1) for key, value in like.items()}
    with refusals_shared(None, validating=False):
        dcp.load(state, storage_reader=CheckedReader(folder), planner=planner, no_dist=True)
    return {key: value.tolist() for key, value in state.items()}


def as_lists(state):
    return {key: value.tolist() for key, value in state.items()}


def test_threads_read_at_once_and_only_the_caller_meets_the_planner(tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_JOINED", 0)
    meeting, held, calls = threading.Barrier(read_ahead.THREADS, timeout=20), CheckedFile.held, []
    arrivals = itertools.count()

    def together(*arguments):
        """Only the first reads meet. A later one may be the last in its window, and so alone."""
        if next(arrivals) < meeting.parties:
            meeting.wait()
        return held(*arguments)

    class Planner(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            calls.append((item, threading.current_thread(), torch.is_inference_mode_enabled()))
            return super().resolve_tensor(item)

        def commit_tensor(self, item, tensor):
            assert calls.pop() == (item, threading.main_thread(), True) and not calls

    threads = set(threading.enumerate())  # Those of earlier tests may end meanwhile.
    with mock.patch.object(CheckedFile, "held", together), torch.inference_mode():
        assert load(write(tmp_path / "a", STATE), STATE, Planner()) == as_lists(STATE)
    assert 1 < meeting.parties < next(arrivals) and set(threading.enumerate()) <= threads


@pytest.mark.parametrize("budget", [15_000, 10**9])
def test_what_is_read_ahead_is_bounded(budget, tmp_path, monkeypatch):
    monkeypatch.setattr(read_ahead, "MOST_BYTES", budget)
    stored, started, held = IndexedFolder(write(tmp_path / "a", STATE)), {}, CheckedFile.held

    def noting(file, bounds, memory):
        started[bounds[-1]] = len(memory)
        return held(file, bounds, memory)

    monkeypatch.setattr(read_ahead, "MOST_JOINED", 0)
    with mock.patch.object(CheckedFile, "held", noting):
        for _, archive in read_ahead.read_ahead(stored, stored.index.storage_data):
            ahead = [size for end, size in started.copy().items() if end > archive.start]
            assert sum(ahead) <= budget and len(ahead) <= read_ahead.MOST_READS
    assert len(started) == len(STATE) - (budget < STATE["w7"].nbytes)
    assert load(stored.folder, STATE) == as_lists(STATE)


def test_small_neighbours_take_one_read_and_equal_ones_one_unpickling(tmp_path):
    folder = write(tmp_path / "a", STATE)
    wanted = {key: value for key, value in STATE.items() if key != "w20"}
    with (
        mock.patch("os.preadv", wraps=os.preadv) as reads,
        mock.patch.object(tensor_reader, "load_archive", wraps=tensor_reader.load_archive) as loads,
    ):
        assert load(folder, wanted) == as_lists(wanted)
    # Threads can lose an increment of `call_count`.
    assert (len(reads.call_args_list), loads.call_count) == (2, 2)
    skipped = (folder / "__0_0.distcp").stat().st_size - sum(
        len(call.args[1][0]) for call in reads.call_args_list
    )
    assert skipped > STATE["w20"].nbytes


@pytest.mark.parametrize("smallest", [1, 1 << 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32, torch.float64])
def test_any_layout_reaches_any_target(smallest, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "SMALLEST", smallest)
    square = torch.arange(16.0).view(4, 4)
    layouts = {
        "plain": square,
        "turned": square.t(),
        "part": torch.arange(32.0)[8:24].view(4, 4),
        "repeated": square[0].expand(4, 4),
        "negated": torch._neg_view(square),
        "halves": cut(square, [2]),
        "empty": square[:0].clone(),
        "scalar": torch.tensor(3.0),
    }
    saved = {f"{name}{n}": each for name, each in layouts.items() for n in range(3)}
    values = {key: square if key.startswith("halves") else each for key, each in saved.items()}
    state = {key: torch.full(each.shape, -1, dtype=dtype) for key, each in values.items()}
    state |= {key: each.t() for key, each in state.items() if key.endswith("2")}
    state["empty2"] = state["empty2"].t()
    dcp.load(state, storage_reader=CheckedReader(write(tmp_path / "a", saved)), no_dist=True)
    assert as_lists(state) == as_lists(values)


def test_a_large_chunk_is_read_straight_into_a_target_that_is_its_alone(tmp_path, monkeypatch):
    class Adding(dcp.DefaultLoadPlanner):
        def resolve_tensor(self, item):
            return torch.empty_like(super().resolve_tensor(item))

        def commit_tensor(self, item, tensor):
            super().resolve_tensor(item).add_(tensor)

    def straight(planner=None):
        own, tied = torch.ones(500), torch.ones(500)
        state = {"w1": own, "w2": tied, "w3": tied}
        with mock.patch.object(Archive, "_fill", autospec=True, side_effect=Archive._fill) as spy:
            dcp.load(state, storage_reader=CheckedReader(folder), planner=planner, no_dist=True)
        filled = [torch.frombuffer(call.args[2], dtype=torch.uint8) for call in spy.call_args_list]
        keys = [k for k, v in state.items() if v.data_ptr() in map(torch.Tensor.data_ptr, filled)]
        return keys, set(own.tolist()), set(tied.tolist())

    monkeypatch.setattr(destinations, "SMALLEST", 1000)
    folder = write(tmp_path / "a", STATE)
    assert straight() == (["w1"], {1}, {3})
    assert straight(Adding()) == ([], {2}, {6})


def test_it_reads_where_no_thread_can_start(tmp_path):
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        assert load(write(tmp_path / "a", STATE), STATE) == as_lists(STATE)


@pytest.mark.parametrize("smallest", [1, 1 << 20])
def test_no_flipped_byte_in_a_shard_changes_what_loads(smallest, tmp_path, monkeypatch):
    monkeypatch.setattr(destinations, "SMALLEST", smallest)
    state = {"w": LINE, "like it": -LINE}
    folder, refusals = write(tmp_path / "a", state), 0
    content = (shard := folder / "__0_0.distcp").read_bytes()
    for at in range(0, len(content), 7):
        shard.write_bytes(content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        try:
            assert load(folder, state) == as_lists(state)
        except CheckpointFixError:
            refusals += 1
    assert refusals > 2 * LINE.nbytes / 7


@pytest.mark.parametrize("starts", [(0, 4), (0, 4, 4), (0, 4, 8)])
def test_chunks_may_run_past_the_end_or_be_listed_twice(starts, tmp_path):
    pieces = [Piece((at,), torch.arange(4.0) + at) for at in starts]
    folder = write(tmp_path / "a", {"w": Sharded((6,), pieces)})
    if len(set(starts)) == len(starts):
        assert IndexedFolder(folder).verify(10_000)
    assert load(folder, {"w": LINE[:6]}) == {"w": LINE[:6].tolist()}


@pytest.mark.parametrize("starts", [(0, 3), (0, 5), (0, 12), (1, 4), (0, 0)])
def test_a_moved_chunk_is_refused_only_if_its_tensor_is_loaded(starts, tmp_path):
    moved = Sharded((8,), [Piece((at,), LINE[:4].clone()) for at in starts])
    folder = write(tmp_path / "a", {"moved": moved, "w": LINE})
    assert load(folder, {"w": LINE}) == {"w": LINE.tolist()}
    with pytest.raises(CheckpointFixError, match="'moved' do not fit together"):
        load(folder, {"moved": LINE})


def test_a_key_that_a_tool_has_dropped_from_the_index_is_no_damage(tmp_path):
    folder = write(tmp_path / "a", {"dropped": LINE, "w": LINE})
    index = pickle.loads((folder / ".metadata").read_bytes())
    del index.state_dict_metadata["dropped"]
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert load(folder, {"w": LINE}) == {"w": LINE.tolist()}


def test_folders_that_the_loops_can_judge_are_left_to_them(tmp_path):
    refuse_unfinished(tmp_path)
    (tmp_path / "common.pt").touch()
    with pytest.raises(NotImplementedError, match="is an unfinished save"):
        refuse_unfinished(tmp_path)
    with mock.patch("os.listdir", side_effect=PermissionError):
        refuse_unfinished(tmp_path)
        warn_of_fresh_start(tmp_path, tmp_path, None)
    (tmp_path / "mp_rank_00").mkdir()
    refuse_unfinished(tmp_path)
    (tmp_path / "tracker").write_text("+12")
    assert int(read_tracker(tmp_path / "tracker", None)) == 12


@pytest.mark.parametrize("name", ["metadata.json", "ckpt_fix.json", "integrity.json"])
def test_deeply_nested_json_is_damage(name, tmp_path):
    folder = shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / "a")
    (folder / name).write_text("[" * 200_000)
    with pytest.raises(Damaged, match=f"{name} is damaged"):
        (read_manifest if name == "integrity.json" else check_config)(folder)


def test_an_error_keeps_its_types_and_details_through_a_pickle():
    models = OSError(errno.ENOENT, "gone", "file"), json.JSONDecodeError("odd", "{", 1)
    error = pickle.loads(pickle.dumps(typed_like(Damaged("text"), *models)))
    assert all(isinstance(error, kind) for kind in (Damaged, *map(type, models)))
    assert (str(error), error.errno, error.filename, error.pos) == ("text", errno.ENOENT, "file", 1)


def test_every_rank_takes_the_same_handler():
    def fail():
        if collectives.rank() == 0:
            raise OSError(errno.EACCES, "not yours")

    def work():
        with pytest.raises(PermissionError) as first, collectives.failing_together():
            fail()
        with pytest.raises(PermissionError) as second:
            collectives.broadcast_from_rank_0(fail)
        return [(isinstance(e.value, CheckpointFixError), e.value.errno) for e in (first, second)]

    assert on_ranks(2, work) == [[(False, errno.EACCES)] * 2, [(True, errno.EACCES)] * 2]
