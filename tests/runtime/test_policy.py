"""The kinds of warning, strict mode and the report."""

import datetime
import json
import os
import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import REPOSITORY, TESTS, python

from megatron_ckpt_fix import CheckpointFixError, pytorch
from megatron_ckpt_fix.runtime import kinds, log, report, settings
from megatron_ckpt_fix.runtime.disk.durable import make_durable
from megatron_ckpt_fix.runtime.storage.single_files import read_legacy_checkpoint, read_torch_file
from megatron_ckpt_fix.runtime.storage.unknown_names import warn_of_untrusted_in_file
from megatron_ckpt_fix.selftest import runner

USUAL = set(kinds.ALL) - {"unverified"}


class Unknown:
    pass


@pytest.fixture
def lines(tmp_path, monkeypatch):
    """Turns the report on, and gives a function that reads it."""
    path = tmp_path / "new folder" / "report.jsonl"
    monkeypatch.setenv(settings.REPORT, str(path))
    return lambda: list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", set()),
        (" Off ", set()),
        ("1", USUAL),
        (" State, fresh-start ,\r\n", {"state", "fresh-start"}),
        ("unverified,TRUE", set(kinds.ALL)),
        ("all", set(kinds.ALL)),
    ],
)
def test_strict_kinds(value, expected, monkeypatch):
    monkeypatch.setenv(settings.STRICT, value)
    assert settings.strict_kinds() == set(filter(settings.strict, kinds.ALL)) == expected


@pytest.mark.parametrize(
    ("value", "hint"),
    [("1,fresh_start", "mean fresh-start?"), ("state data", "commas"), ("0,state", "name '0'")],
)
def test_a_mistyped_kind(value, hint, monkeypatch):
    monkeypatch.setenv(settings.STRICT, value)
    with pytest.raises(CheckpointFixError, match=re.escape(hint)):
        settings.strict_kinds()


def test_only_the_listed_kinds_raise_and_each_is_reported_once(lines, monkeypatch, caplog):
    monkeypatch.setenv(settings.STRICT, "state,data")
    log.warn("fewer ranks", kinds.LAYOUT)
    log.log_warning("on one rank", kinds.STATE)
    with pytest.raises(CheckpointFixError, match=r"^lost \[state\]"):
        log.warn("lost", kinds.STATE)
    assert [each.split(": ")[1] for each in caplog.messages] == [
        "fewer ranks [layout]",
        "on one rank [state]",
    ]
    assert [(each["kind"], each["message"], each["raised"]) for each in lines()] == [
        ("layout", "fewer ranks", False),
        ("state", "on one rank", False),
        ("state", "lost", True),
    ]


def test_unverified_is_a_note_unless_it_is_listed(lines, monkeypatch, caplog):
    monkeypatch.setenv(settings.STRICT, "1")
    log.unverified("no record")
    assert [each.levelname for each in caplog.records] == ["INFO"] and not lines()
    monkeypatch.setenv(settings.STRICT, "1,unverified")
    with pytest.raises(CheckpointFixError, match=r"no record \[unverified\]"):
        log.unverified("no record")


def test_other_ranks_raise_but_do_not_write(lines, monkeypatch):
    monkeypatch.setenv(settings.STRICT, "1")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(CheckpointFixError):
        log.warn("lost", kinds.STATE)
    assert not lines()


def test_the_lines_keep_the_fields_of_the_stored_sample(lines):
    report.Timer("save", "torch_dist").finish("s3://bucket/run", asynchronous=True)
    report.Timer("load", "torch_dist").finish(Path("run"))
    with mock.patch.object(log, "console"):  # pytest-xdist cannot pass on such a log.
        log.log_warning("two\nlines, and a name that is no UTF-8: \udcff", kinds.LAYOUT)
    stored = (TESTS / "samples/report-v1/report.jsonl").read_text().splitlines()
    for old, new in zip(map(json.loads, stored[:3]), lines(), strict=True):
        assert (new["version"], new["event"]) == (old["version"], old["event"])
        assert all(type(new[name]) is type(value) for name, value in old.items())
        assert datetime.datetime.fromisoformat(new["time"]).tzinfo
    assert [each["path"] for each in lines()[:2]] == ["s3://bucket/run", os.path.abspath("run")]


@pytest.mark.parametrize("obstacle", ["full disk", "unread pipe", "file as folder", "folder"])
def test_a_report_that_cannot_be_written_warns_once(obstacle, tmp_path, monkeypatch, caplog):
    os.mkfifo(tmp_path / "pipe")
    paths = {"full disk": "/dev/full", "unread pipe": "pipe", "file as folder": "pipe/a/report"}
    monkeypatch.setenv(settings.REPORT, str(tmp_path / paths.get(obstacle, "")))
    monkeypatch.setenv(settings.STRICT, "all")
    report.record("save")
    report.record("load")
    assert ["will lack lines" in each for each in caplog.messages] == [True]


@pytest.mark.parametrize("value", ["1", "logs/", ".", "s3://bucket/report"])
def test_a_value_that_is_no_file_stops_the_import(value):
    done = python("-c", "import megatron_ckpt_fix", MEGATRON_CKPT_FIX_REPORT=value)
    assert "is not the path of a file" in done.stderr


def test_a_relative_report_stays_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setenv(settings.REPORT, "stays.jsonl")
    for folder in (tmp_path, tmp_path / "other"):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        report.record("save")
    assert (tmp_path / "stays.jsonl").read_text().count("\n") == 2


def test_the_selftests_jobs_write_no_report(lines, tmp_path):
    request = types.SimpleNamespace(trials=[], folder=tmp_path, on_gpu=False)
    with mock.patch("subprocess.Popen") as started:
        runner._Worker(request)
    assert started.call_args.kwargs["env"][settings.REPORT] == ""


def test_a_plain_pytorch_job(lines, tmp_path):
    model = torch.nn.Linear(2, 2)
    pytorch.save(tmp_path / "c", model, layout="full")
    pytorch.load(tmp_path / "c", model)
    found = [(each["event"], each["path"], each["format"]) for each in lines() if "path" in each]
    assert found == [(event, str(tmp_path / "c"), "pytorch") for event in ("save", "load")]


def test_the_legacy_format(lines, tmp_path):
    """The helpers, in the order in which Megatron-LM calls them."""
    folder = tmp_path / "iter_0000001"
    file = folder / "mp_rank_00/model_optim_rng.pt"
    file.parent.mkdir(parents=True)
    warn_of_untrusted_in_file({})
    torch.save({}, file)
    make_durable(file)
    assert not lines()  # Other ranks may still be writing.
    make_durable(folder)
    for is_preview in (True, False):
        read_legacy_checkpoint(file, is_preview)
    found = [(each["event"], each["path"]) for each in lines()]
    assert found == [("save", str(folder)), ("load", str(folder))]


def test_strict_trust_spares_a_legacy_save_and_refuses_its_load(lines, tmp_path, monkeypatch):
    monkeypatch.setenv(settings.STRICT, "trust")
    warn_of_untrusted_in_file({"args": Unknown()})  # The ranks that write nothing would hang.
    torch.save({"args": Unknown()}, tmp_path / "model.pt")
    with pytest.raises(CheckpointFixError, match=r"Unknown \[trust\]"):
        read_torch_file(tmp_path / "model.pt")
    assert [(each["kind"], each["raised"]) for each in lines()] == [
        ("trust", False),
        ("trust", True),
    ]


def test_the_docs_list_every_kind():
    text = (REPOSITORY / "docs/usage.md").read_text()
    table = text.partition("| Kind |")[2].partition("\n\n")[0]
    assert re.findall(r"^\| `(\S+)`", table, re.MULTILINE) == list(kinds.ALL)
