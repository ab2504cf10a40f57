"""JSON that Python's parser, or what comes after it, cannot take."""

import json
import shutil

import pytest
from commands import refusal, run
from states import save, seal
from support import TESTS

TRACE = TESTS / "samples/trace-v1"


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("metadata.json", "sharded_backend"),
        ("ckpt_fix.json", "version"),
        ("integrity.json", "files"),
    ],
)
@pytest.mark.parametrize("value", [nested(100_000), "9" * 5000], ids=["deep", "long"])
def test_in_a_checkpoint(tmp_path, name, key, value):
    folder = seal(save(tmp_path / "c"))
    (folder / name).write_text(f'{{"{key}": {value}}}')
    for words in (("check", folder), ("repair", folder, tmp_path / "out")):
        status, out, err = run(*words)
        assert (status, err.count("\n")) in ((1, 0), (2, 1))
        assert f"{name} is damaged" in out or "nested too deeply" in err


def with_line(tmp_path, change):
    (file,) = shutil.copytree(TRACE / "resumed", tmp_path / "t").iterdir()
    lines = file.read_text().splitlines()
    lines[-1] = change(lines[-1])
    file.write_text("\n".join([*lines, ""]))
    return file.parent


@pytest.mark.parametrize(
    "change",
    [
        lambda line: json.dumps({"event": "save", "path": "x", "time": 10**400}),
        lambda line: json.dumps({"event": "load", "path": "x", "time": 10**400}),
        lambda line: line.replace('"position":null', '"position":' + "9" * 4300),
        lambda line: line.replace('"position":null', '"position":' + "9" * 5000),
        lambda line: nested(100_000),
    ],
)
def test_in_a_trace(tmp_path, change):
    assert "is damaged in line 5" in refusal(
        "parity", TRACE / "straight", with_line(tmp_path, change)
    )


def test_a_trace_behind_a_loop_of_links(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "loop is not a folder" in refusal("parity", TRACE / "straight", tmp_path / "loop")
    folder = shutil.copytree(TRACE / "resumed", tmp_path / "t")
    (folder / "rank0.2.2.jsonl").symlink_to("rank0.2.2.jsonl")
    assert "rank0.2.2.jsonl is not a file" in refusal("parity", TRACE / "straight", folder)
