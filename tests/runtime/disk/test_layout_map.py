"""The stored map of a shard's buckets, and the atlas of several."""

import json
import shutil
from pathlib import Path

import pytest
from support import TESTS

from megatron_ckpt_fix.runtime.disk import layout_map
from megatron_ckpt_fix.runtime.disk.atlas import Atlas, owner_of
from megatron_ckpt_fix.runtime.disk.boxes import Box
from megatron_ckpt_fix.runtime.disk.checked_files import CheckedFolder
from megatron_ckpt_fix.runtime.disk.layout_map import Run, ShardMap, Unplaced
from megatron_ckpt_fix.runtime.errors import Damaged, PerhapsNewer

SAMPLE = TESTS / "samples/map-v1"
SHARD = "optimizer.distributed.dp_group_idx_{}"


def half(number, is_copy=False):
    runs = [
        Run((0, 0), 0, "w", Box((0, 3 * number), (4, 3)), 0, False),
        Run((0, 0), 64, "norm", Box((0,), (6,)), 1, is_copy),
    ]
    shapes, unplaced = {"w": (4, 6), "norm": (6,)}, [Unplaced((1, 0), 0, 5, "odd")]
    return ShardMap(SHARD.format(number), {(0, 0): 70, (1, 0): 5}, shapes, {"w"}, runs, unplaced)


def test_a_map_comes_back_as_it_was():
    assert layout_map.decode(layout_map.encode(half(1)), Path("map")) == half(1)


def test_the_sample_of_version_1_opens():
    stored = CheckedFolder(SAMPLE)
    atlas = Atlas(layout_map.read(stored, name) for name in layout_map.names_in(stored))
    assert list(atlas.maps) == [SHARD.format(0), SHARD.format(1)]
    assert all(atlas.covers(key, Box.all_of(shape)) for key, shape in atlas.shapes.items())
    # The last rows of the gate, and the first of the other half of a gated MLP.
    found = atlas.sources_of("decoder.layers.mlp.linear_fc1.weight", Box((0, 7, 0), (1, 2, 4)))
    assert [(source.shard[-1], source.run.box.offset) for source in found] == [
        ("0", (0, 8, 0)),
        ("1", (0, 4, 0)),
    ]


def test_a_map_counts_only_while_the_sidecar_vouches_for_it(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "copy")
    first, second = layout_map.names_in(CheckedFolder(folder))
    shutil.copy(folder / second, folder / first)
    with pytest.raises(Damaged, match="from another save"):
        layout_map.read(CheckedFolder(folder), first)
    (folder / "ckpt_fix.json").unlink()
    assert layout_map.names_in(CheckedFolder(folder)) == []


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (0, 60),  # Into the next run.
        (0, -1),
        (0, 1.5),
        (1, "unknown"),
        (2, [0, 4]),
        (2, [0]),
        (3, [40, 3]),
        (4, "first"),
    ],
)
def test_a_run_that_makes_no_sense_is_damage(place, value):
    content = json.loads(layout_map.encode(half(0)))
    content["buckets"][0]["runs"][0][place] = value
    with pytest.raises(Damaged, match="map is damaged"):
        layout_map.decode(json.dumps(content).encode(), Path("map"))


def test_a_later_version_is_named():
    with pytest.raises(PerhapsNewer):
        layout_map.decode(b'{"version": 2}', Path("map"))


@pytest.mark.parametrize("main", [0, 1])
def test_of_two_copies_the_one_counts_that_does_for_the_weights(main):
    atlas = Atlas(half(number, is_copy=number != main) for number in (0, 1))
    assert [each.shard for each in atlas.sources_of("norm", Box((2,), (1,)))] == [
        SHARD.format(main)
    ]


def test_a_box_is_covered_only_if_all_its_parts_are_held():
    atlas = Atlas([half(0)])
    assert atlas.covers("w", Box((1, 0), (9, 3)))  # Rows beyond the tensor do not count.
    assert not atlas.covers("w", Box((1, 2), (1, 2)))


def test_a_frameworks_prefix_tells_optimizers_apart():
    prefixes = "", "chained_1.", "critic.", "critic.chained_0.chained_1."
    assert [owner_of(each + SHARD.format(3)) for each in prefixes] == ["", "", "critic.", "critic."]
