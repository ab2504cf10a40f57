"""`convert` harms no input and passes no damage on, alone or on several ranks."""

import hashlib
import json
import os
import zipfile

import pytest
import torch
from commands import refusal, report, run
from convertible import (
    bucket_common,
    converted,
    in_buckets,
    mapped,
    read_by_torch,
    refused,
    same,
    shard_name,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from states import MEAN, flip, random, stale, tensors
from support import python, snapshot
from test_input import put_pickle
from test_ranks import on_two_ranks

from megatron_ckpt_fix.offline.convert import shards
from megatron_ckpt_fix.runtime.disk import layout_map, sidecar
from megatron_ckpt_fix.runtime.disk.boxes import Box


def test_no_pickle_is_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    converted(mapped(tmp_path / "c", shared=bucket_common(args=Touching())))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("what", ["w", "exp_avg", "extra", "common", "scale"])
def test_damage_gets_no_new_checksum(tmp_path, what):
    entries, maps = in_buckets(tensors())
    marks = {
        name: torch.tensor([n + 0.123456]) for n, name in enumerate(["extra", "common", "scale"])
    }
    entries["extra/shard_0_1"] = marks["extra"]
    for number in range(2):
        entries[f"{shard_name(number)}.grad_scaler/shard_0_1"] = {"scale": marks["scale"]}
    source = mapped(tmp_path / "c", entries, maps, bucket_common(own=marks["common"]))
    marks |= {"w": tensors()["w"][5], "exp_avg": tensors()[MEAN][5]}
    wanted = bytes(marks[what].view(torch.uint8).tolist())
    path = source / ("common.pt" if what == "common" else "__0_0.distcp")
    flip(path, path.read_bytes().index(wanted))
    assert f"{path} is damaged" in refused(source)


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp", "common.pt"])
@pytest.mark.parametrize("harm", ["cut", "gone"])
def test_a_file_that_is_cut_or_gone_is_named(tmp_path, name, harm):
    path = mapped(tmp_path / "c") / name
    path.write_bytes(path.read_bytes()[:-9]) if harm == "cut" else path.unlink()
    assert name in refused(tmp_path / "c")


def test_a_damaged_map_is_replaced_by_an_inferred_one(tmp_path):
    entries, maps = in_buckets(tensors(), edges=())
    flip(mapped(tmp_path / "c", entries, maps) / (name := layout_map.file_name(shard_name(0))), 50)
    (note,) = report("convert", tmp_path / "c", tmp_path / "out")["notes"]
    assert name in note and same(read_by_torch(tmp_path / "out"), tensors())


def test_a_result_that_was_written_wrongly_gets_no_name(tmp_path, monkeypatch):
    values = shards._values
    monkeypatch.setattr(shards, "_values", lambda *a: (bytes(b)[:-4] for b in values(*a)))
    assert "the result fails its check" in refused(mapped(tmp_path / "c"))


def test_the_inputs_own_faults_are_reported(tmp_path):
    state = stale()
    found = report("convert", mapped(tmp_path / "c", *in_buckets(state)), tmp_path / "out")
    assert found["status"] == 1 and [f["kind"] for f in found["findings"]] == ["stale-weights"]
    assert same(read_by_torch(tmp_path / "out"), state)


def test_it_writes_only_to_a_new_folder_outside_its_input(tmp_path):
    source = mapped(tmp_path / "c")
    (tmp_path / "out").mkdir()
    assert "exists already: convert" in refused(source)
    assert "inside the input" in refusal("convert", source, source / "out")
    assert "does not exist" in refusal("convert", source, tmp_path / "no" / "out")
    assert "does not exist" in refusal("convert", tmp_path / "no", tmp_path / "new")


def test_a_manifest_is_checked_and_written_anew(tmp_path):
    source = mapped(tmp_path / "c")
    (source / "notes.txt").write_text("a")
    files = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in source.iterdir()}
    (source / "integrity.json").write_text(json.dumps({"algorithm": "sha256", "files": files}))
    (source / "notes.txt").write_text("b")
    assert "records: notes.txt" in refused(source)
    (source / "notes.txt").write_text("a")
    output = converted(source)
    others = (p for p in output.iterdir() if p.name != "integrity.json")
    listed = json.loads((output / "integrity.json").read_text())["files"]
    assert listed == {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in others}


def test_it_needs_no_torch(tmp_path):
    script = "import sys; from megatron_ckpt_fix import cli; sys.modules['torch'] = None\n"
    script += "sys.exit(cli.main(sys.argv[1:]))"
    done = python("-c", script, "convert", mapped(tmp_path / "c"), tmp_path / "out")
    assert done.returncode == 0, done.stderr


def _large(folder):
    """Enough for several files."""
    state = tensors(shape=(4096, 1024))
    boxes = [Box((1024 * n, 0), (1024, 1024)) for n in range(4)]
    return mapped(folder, *in_buckets(state, boxes))


@pytest.mark.job
def test_two_ranks_split_the_work_and_write_what_one_does(tmp_path):
    source = _large(tmp_path / "c")
    done = on_two_ranks(tmp_path, "convert", source, tmp_path / "two", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["output"] == str(tmp_path / "two")
    assert snapshot(tmp_path / "two") == snapshot(converted(source))
    first, second = (
        {line for line in (tmp_path / f"rank{n}").read_text().splitlines() if "bucket" in line}
        for n in (0, 1)
    )
    assert first and second and not first & second


@pytest.mark.job
@pytest.mark.full("it starts torchrun once more")
def test_damage_that_one_rank_meets_is_reported_once_and_leaves_nothing(tmp_path):
    path = _large(tmp_path / "c") / "__1_0.distcp"
    flip(path, path.stat().st_size - 10**6)
    done = on_two_ranks(tmp_path, "convert", tmp_path / "c", tmp_path / "out")
    assert done.returncode and done.stderr.count("fails its CRC-32") == 1
    assert not [*tmp_path.glob("out"), *tmp_path.glob(".ckpt-fix*")]


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)))
@given(data=st.data())
@pytest.mark.full("the other tests here garble chosen places")
def test_garbled_files_never_give_a_traceback_or_other_state(tmp_path_factory, data):
    state = tensors(shape=(4, 2))
    entries, maps = in_buckets(state, [Box((0, 0), (2, 2)), Box((2, 0), (2, 2))], edges=[1])
    source = mapped(
        tmp_path_factory.mktemp("fuzz") / "c", entries, maps, bucket_common(a=random(1))
    )
    name = data.draw(st.sampled_from([".metadata", "__0_0.distcp", "common.pt", "its pickle"]))
    inner = zipfile.ZipFile(source / "common.pt").read("common/data.pkl")
    content = bytearray(inner if name == "its pickle" else (source / name).read_bytes())
    dice = data.draw(st.randoms(use_true_random=True))
    content[dice.randrange(len(content))] = dice.randrange(256)
    if name == "its pickle":
        put_pickle(source / "common.pt", content)
    else:
        (source / name).write_bytes(content)
    if name in (".metadata", "its pickle"):  # Else the sidecar refuses it before it is parsed.
        files = sidecar.Sidecar(source).files
        sidecar.write(source, {each: sidecar.describe(source / each) for each in files})
    status = run("convert", source, source.with_name("out"))[0]
    assert source.with_name("out").exists() == (status in (0, 1)) and status in (0, 1, 2)
    if status != 2 and name != ".metadata":
        assert same(read_by_torch(source.with_name("out")), state)
