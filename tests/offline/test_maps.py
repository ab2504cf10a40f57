"""What `check`, `repair`, `inspect` and the commands for a run make of a checkpoint's maps."""

import os
import re
from random import Random

import numpy
import pytest
import torch
from bucketed import (
    FC1,
    K_NORM,
    Q_NORM,
    QKV,
    Layout,
    Model,
    build,
    make_stale,
    store,
    unplace,
    values_of,
)
from commands import differences, findings, report, run
from states import flip

from megatron_ckpt_fix.offline.masters import pieces
from megatron_ckpt_fix.offline.masters.inference import NotInferred
from megatron_ckpt_fix.offline.masters.maps import maps_of
from megatron_ckpt_fix.offline.reader.checkpoint import Checkpoint
from megatron_ckpt_fix.offline.workers import Team
from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
from megatron_ckpt_fix.runtime.disk.atlas import Atlas
from megatron_ckpt_fix.runtime.disk.boxes import Box
from megatron_ckpt_fix.runtime.errors import Damaged
from megatron_ckpt_fix.runtime.paths import TRACKER

MAP = layout_map.file_name("optimizer.distributed.dp_group_idx_1")
LAYOUT = Layout(tp=2, dp=3)
BOUND = "other-data-parallel-sizes"


def streamed(folder, key, box):
    checkpoint = Checkpoint(folder)
    mapped = pieces.MappedState(checkpoint, Atlas(maps_of(checkpoint, Team())))
    return list(pieces.PieceReader(checkpoint).stream(mapped.pieces(key, "exp_avg", box), box))


@pytest.mark.parametrize("key", [FC1, FC1.replace("fc1", "fc2")])
def test_any_box_of_a_state_is_read_in_row_order(tmp_path, monkeypatch, key):
    monkeypatch.setattr(pieces, "_MOST_ASSEMBLED", 50)
    folder, whole = (
        store(tmp_path / "c", *build(Model(), LAYOUT)),
        values_of(Model())[key]["exp_avg"],
    )
    rows, columns = whole.shape[1:]
    for box in (Box.all_of(whole.shape), Box((1, 3, 2), (1, rows - 4, columns - 3))):
        found = numpy.concatenate(streamed(folder, key, box)).view(numpy.float32)
        assert found.tolist() == whole[box.within(Box.all_of(whole.shape))].flatten().tolist()


def test_the_reader_checks_crcs(tmp_path):
    folder, whole = (
        store(tmp_path / "c", *build(Model(), Layout())),
        values_of(Model())[QKV]["exp_avg"],
    )
    path = folder / "__0_0.distcp"
    flip(path, path.read_bytes().index(whole[1].numpy().tobytes()))
    with pytest.raises(Damaged, match="CRC-32"):
        streamed(folder, QKV, Box((1, 20, 0), (1, 1, 8)))


def test_stale_weights_that_values_cannot_match_are_rebuilt_by_the_map(tmp_path):
    values = values_of(Model())
    for key in (Q_NORM, K_NORM):  # The update has taken each of them one unit from 1.
        values[key]["param"] -= values[key]["exp_avg"].sign() / 128
    entries, maps = build(Model(), LAYOUT, values)
    assert "stale-weights" not in findings(store(tmp_path / "stock", entries))
    assert list(findings(store(tmp_path / "c", entries, maps))) == ["stale-weights"]
    assert report("repair", tmp_path / "c", tmp_path / "out")["status"] == 0
    for key in (Q_NORM, K_NORM):
        values[key]["weights"] = values[key]["param"].bfloat16()
    healthy = store(tmp_path / "healthy", *build(Model(), LAYOUT, values))
    assert differences(tmp_path / "out", healthy) == {}


def test_swapped_weights_are_noticed_only_with_a_map(tmp_path):
    values = values_of(Model())
    values[QKV]["weights"] = values[QKV]["weights"].flip(0)
    entries, maps = build(Model(), LAYOUT, values)
    assert findings(store(tmp_path / "stock", entries)) == {}
    assert findings(store(tmp_path / "c", entries, maps))["masters-disagree"].endswith(QKV)


def test_a_map_tells_the_padding_of_remainders_too(tmp_path):
    """On 128 ranks, some gaps start where a rank's share does."""
    sides = []
    for filler in (0.0, 7.0):
        entries, maps = build(Model(), Layout(dp=128), filler=filler)
        for key in (key for key in entries if key.endswith(".param")):
            entries[key].pieces[:] = (p._replace(data=p.data.short()) for p in entries[key].pieces)
        sides.append(store(tmp_path / str(filler), entries, maps))
    assert differences(*sides) == {}


@pytest.mark.parametrize("change", ["renamed", "unplaced"])
def test_where_a_map_does_not_find_the_weights_their_values_do(tmp_path, change):
    values = values_of(Model())
    make_stale(values, QKV)
    entries, maps = build(Model(), LAYOUT, values)
    if change == "renamed":
        entries = {"module." * ("optimizer" not in key) + key: v for key, v in entries.items()}
    else:
        maps = [unplace(shard, FC1) for shard in maps]
    assert findings(store(tmp_path / "c", entries, maps))["stale-weights"].endswith(QKV)


def test_interleaved_state_is_not_held_against_the_weights(tmp_path):
    values = values_of(Model())
    values[FC1]["weights"] = values[FC1]["weights"].flip(1)
    entries, maps = build(Model(), LAYOUT, values)
    found = report(
        "check", store(tmp_path / "c", entries, [m._replace(interleaved={FC1: 4}) for m in maps])
    )
    assert found["findings"] == [] and "GLU interleaving" in found["notes"][0]


def rewrite(folder, content):
    """As if the save had written it."""
    (folder / MAP).write_bytes(content)
    sidecar.write(folder, sidecar.Sidecar(folder).files | {MAP: sidecar.describe(folder / MAP)})


def with_other(**fields):
    def harm(folder):
        shard = layout_map.decode((folder / MAP).read_bytes(), folder / MAP)
        changes = {name: change(getattr(shard, name)) for name, change in fields.items()}
        rewrite(folder, layout_map.encode(shard._replace(**changes)))

    return harm


HARMS = {
    "is missing": lambda folder: os.remove(folder / MAP),
    "from another save": lambda folder: flip(folder / MAP, 200),
    "is damaged": lambda folder: rewrite(folder, b"[]"),
    "another shard": with_other(shard=lambda name: name + "0"),
    "other buckets": with_other(buckets=lambda sizes: {at: n + 1 for at, n in sizes.items()}),
    "the shape": with_other(shapes=lambda shapes: shapes | {QKV: (9, 24, 8)}),
}


@pytest.mark.parametrize("words", HARMS)
@pytest.mark.sample(words=["other buckets"])
def test_a_bad_map_is_a_finding_but_no_reason_to_go_back(tmp_path, words):
    entries, maps = build(Model(), LAYOUT)
    store(tmp_path / "iter_0000050", entries, maps)
    HARMS[words](folder := store(tmp_path / "iter_0000100", entries, maps))
    (tmp_path / TRACKER).write_text("100")
    for flags in ([], ["--quick"], ["--all"]):
        found = report("check", tmp_path, *flags)
        (finding,) = found["findings"]
        assert finding["kind"] == "map-unusable" and found["ancestor"] is None
        assert MAP in finding["problem"] and words in finding["problem"]
    listed, rolled = report("list", tmp_path), report("rollback", tmp_path)
    assert [each["health"] for each in listed["iterations"]] == ["whole"] * 2
    assert (listed["status"], rolled["outcome"]) == (0, "unchanged")
    assert all(MAP in " ".join(each["notes"]) for each in (listed, rolled))
    found = report("inspect", folder)
    assert found["resumes_with_fixes_on"] == BOUND and MAP in found["notes"][0]
    inferred = maps_of(Checkpoint(folder), Team())
    assert all(a.is_laid_out_like(b) for a, b in zip(inferred, maps, strict=True))


@pytest.mark.full("it runs the commands many times")
def test_a_map_with_any_value_changed_ends_in_no_traceback(tmp_path):
    """With its checksum made right, so that only the tests of its content stand in the way."""
    healthy, folder = (store(tmp_path / name, *build(Model(), LAYOUT)) for name in "ab")
    text, draw = (folder / MAP).read_text(), Random(0)
    values = list(re.finditer(r'[0-9]+|true|false|"[^"]*"', text))
    for value in draw.sample(values, 40):
        other = draw.choice(["0", "1", "7", "null", "[]", '"x"', f'"{QKV}"', str(2**61)])
        rewrite(folder, (text[: value.start()] + other + text[value.end() :]).encode())
        for words in (["check"], ["inspect"], ["diff", healthy]):
            status, _, err = run(*words, folder)
            assert status in (0, 1, 2) and err.count("\n") <= 1, err


def test_a_bad_map_is_named_if_none_can_be_inferred(tmp_path):
    os.remove(store(tmp_path / "c", *build(Model(frozen=("q_layernorm",)), LAYOUT)) / MAP)
    with pytest.raises(NotInferred, match=f"{MAP} is missing. No map can be inferred"):
        maps_of(Checkpoint(tmp_path / "c"), Team())


def test_a_map_from_a_newer_release_is_only_a_note(tmp_path):
    rewrite(folder := store(tmp_path / "c", *build(Model(), LAYOUT)), b'{"version": 2}')
    found = report("check", folder)
    assert found["findings"] == [] and "newer megatron-ckpt-fix" in found["notes"][0]


def without_runs(shard, is_gone):
    return shard._replace(runs=[run for run in shard.runs if not is_gone(run)])


@pytest.mark.parametrize(
    ("change", "with_fixes", "words"),
    [
        (lambda m: m, "any", "convert"),
        (lambda m: None, BOUND, "try `megatron-ckpt-fix convert"),
        (lambda m: m if m.shard.endswith("0") else None, BOUND, "It has no map"),
        (lambda m: unplace(m, FC1), BOUND, f"cannot place {FC1}"),
        (lambda m: m._replace(interleaved={FC1: 4}), "same-tensor-parallel-size", "interleaved"),
        (lambda m: without_runs(m, lambda r: r.key == QKV and r.box.offset[0]), "any", ""),
        (lambda m: without_runs(m, lambda r: r.key == QKV and r.box.offset[1]), BOUND, QKV),
    ],
)
def test_where_it_resumes(tmp_path, change, with_fixes, words):
    entries, maps = build(Model(), LAYOUT)
    folder = store(tmp_path / "c", entries, list(filter(None, map(change, maps))))
    found = report("inspect", folder)
    assert (found["resumes_on"], found["resumes_with_fixes_on"]) == (BOUND, with_fixes)
    assert [words in note for note in found["notes"]] == [True] * bool(words)
    assert ("with the fixes: any" in run("inspect", folder)[1]) == (with_fixes != BOUND)


def test_convert_is_not_named_for_remainders(tmp_path):
    entries, maps = build(Model(), Layout(), filler=0.0)
    (masters,) = (entries[key].pieces for key in entries if key.endswith(".param"))
    masters[:] = (piece._replace(data=piece.data.to(torch.int16)) for piece in masters)
    (note,) = report("inspect", store(tmp_path / "c", entries))["notes"]
    assert "save again" in note and "convert" not in note.replace(str(tmp_path), "")
    assert report("inspect", store(tmp_path / "mapped", entries, maps))["notes"] == []
