"""Plans that are checked and made on a grid, beside torch's own."""

import copy
import itertools
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint import default_planner, planner_helpers
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorStorageMetadata,
)

from megatron_ckpt_fix.runtime.storage.speed import planners

many = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def chunk(stretches):
    return ChunkStorageMetadata(*(torch.Size(each[n] for each in stretches) for n in (0, 1)))


def cells(cuts):
    axes = ([(a, b - a) for a, b in itertools.pairwise(along)] for along in cuts)
    return [list(cell) for cell in itertools.product(*axes)]


@st.composite
def chunks_of(draw, shape):
    """A grid of uneven cells, with up to two faults."""
    found = cells([sorted({0, n, *draw(st.lists(st.integers(0, n), max_size=3))}) for n in shape])
    for fault in draw(st.lists(st.sampled_from(["drop", "repeat", "move", "resize"]), max_size=2)):
        cell = draw(st.sampled_from(found))
        if fault == "repeat":
            found.append(list(cell))
        elif fault == "drop" and len(found) > 1:
            found.remove(cell)
        elif shape:
            axis, by = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([-2, -1, 1, 2]))
            start, size = cell[axis]
            cell[axis] = (start + by, size) if fault == "move" else (start, size + by)
    return [chunk(cell) for cell in draw(st.permutations(found))]


shapes = st.lists(st.integers(1, 6), max_size=3)


def entry_of(shape, chunks):
    return TensorStorageMetadata(None, torch.Size(shape), chunks)


@many
@given(shapes, st.data(), st.integers(1, 2))
def test_a_save_is_refused_exactly_as_torch_refuses_it(shape, data, ranks):
    entries = {key: entry_of(shape, data.draw(chunks_of(shape))) for key in "ab"}
    plans, index = [None] * ranks, Metadata(entries | {"object": BytesStorageMetadata()})
    assert planners.validate(plans, index) == default_planner._validate_global_plan(plans, index)
    assert list(index.state_dict_metadata) == ["a", "b", "object"]


@many
@given(shapes, st.data())
def test_a_load_reads_exactly_what_torch_would_read(shape, data):
    entry, wanted = entry_of(shape, data.draw(chunks_of(shape))), data.draw(chunks_of(shape))
    ours = planners.read_items("key", entry, wanted)
    theirs = planner_helpers.create_read_items_for_chunk_list("key", entry, wanted)
    assert sorted(map(repr, ours)) == sorted(map(repr, theirs))


def test_sound_grids_never_reach_torchs_comparisons():
    """Else the tests above would compare torch with itself."""
    entry = entry_of([4, 9], [*map(chunk, cells([[0, 1, 2, 4], [0, 5, 9]]))])
    wanted = [*map(chunk, cells([[0, 3, 4], [0, 9]]))]
    accepted = default_planner._validate_global_plan([], Metadata({}))  # Older torch gives True.
    with (
        mock.patch.object(default_planner, "_check_box_overlap", side_effect=AssertionError),
        mock.patch.object(planner_helpers, "create_read_items_for_chunk_list", None),
    ):
        assert planners.validate([None] * 2, Metadata({"key": entry})) == accepted
        assert len(planners.read_items("key", entry, wanted)) == 8


class Megatrons(default_planner.DefaultSavePlanner):
    pass


class Frameworks(Megatrons):
    pass


def test_only_the_one_planner_changes_and_never_a_frameworks_subclass():
    planner, theirs = Megatrons(), Frameworks()
    planners.plan_on_grids(planner)
    planners.plan_on_grids(theirs)
    assert isinstance(planner, Megatrons) and type(planner) is not Megatrons
    assert (type(theirs), type(Megatrons())) == (Frameworks, Megatrons)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_planner_can_still_be_copied(copied):
    planner = Megatrons(flatten_state_dict=False)
    planners.plan_on_grids(planner)
    assert (type(copied(planner)), vars(copied(planner))) == (Megatrons, vars(planner))
