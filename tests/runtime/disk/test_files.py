"""Reading and replacing single files, without Megatron."""

import codecs
import enum
import fractions
import io
import json
import os
import pickle
import shutil
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TESTS

from megatron_ckpt_fix import CheckpointFixError, allow_globals
from megatron_ckpt_fix.runtime import settings
from megatron_ckpt_fix.runtime.disk import journal
from megatron_ckpt_fix.runtime.disk.checked_files import check_config
from megatron_ckpt_fix.runtime.disk.durable import replacing
from megatron_ckpt_fix.runtime.disk.pickle_scan import UNSEEN, names_in
from megatron_ckpt_fix.runtime.disk.torch_zip import Archive, archives
from megatron_ckpt_fix.runtime.paths import is_local
from megatron_ckpt_fix.runtime.storage.indexed_folder import IndexedFolder
from megatron_ckpt_fix.runtime.storage.safe_pickle.trust import untrusted
from megatron_ckpt_fix.runtime.storage.safe_pickle.unpickling import load_archive, load_pickle
from megatron_ckpt_fix.runtime.storage.single_files import read_torch_file
from megatron_ckpt_fix.runtime.storage.trackers import read_tracker, warn_of_fresh_start
from megatron_ckpt_fix.runtime.storage.unknown_names import warn_of_untrusted_in_file

BASE = torch.arange(12.0)
STATE = {"whole": BASE, "view": BASE[4:].view(2, 4).t(), "empty": torch.ones(0), "step": 7}
STATE |= {"half": BASE.bfloat16(), "eight": BASE.to(torch.float8_e4m3fn)}


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def loaded(content):
    return load_archive(Archive(io.BytesIO(content), len(content)))


def test_it_loads_as_torch_does():
    state = loaded(saved(STATE))
    assert repr(state) == repr(STATE) and state["view"].stride() == (1, 4)
    assert state["view"].untyped_storage().data_ptr() == state["whole"].data_ptr()


def test_no_flipped_bit_changes_what_loads():
    content, refused = saved({"w": BASE}), 0
    for at in range(len(content) * 8):
        spoiled = bytearray(content)
        spoiled[at // 8] ^= 1 << at % 8
        try:
            assert repr(loaded(bytes(spoiled))) == repr({"w": BASE})
        except CheckpointFixError:
            refused += 1
    assert refused > 8 * BASE.nbytes


@given(st.lists(st.integers(0, 300), max_size=5))
def test_a_shard_is_walked_from_its_end(sizes):
    parts = [saved(torch.ones(size)) for size in sizes]
    found = list(archives(io.BytesIO(b"".join(parts)), sum(map(len, parts))))
    assert [len(load_archive(archive)) for archive in reversed(found)] == sizes


def test_sizes_and_offsets_of_64_bits():
    file = io.BytesIO()
    with mock.patch("zipfile.ZIP64_LIMIT", 10), zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a/first", b"1" * 50)
        archive.writestr("a/second", b"2" * 60)
    assert Archive(file, len(file.getvalue())).read("second") == b"2" * 60


def test_files_without_checksums_load(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(BASE, tmp_path / "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    torch.save(BASE, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert all(read_torch_file(file).equal(BASE) for file in tmp_path.iterdir())


class Colour(enum.Enum):
    RED = 1


class Attribute:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return getattr, self.arguments


def test_getattr_gives_only_members_of_an_allowed_enum(monkeypatch):
    monkeypatch.setenv(settings.ALLOW, f" {__name__}.Colour, ")
    assert load_pickle(pickle.dumps(Attribute(Colour, "RED")), "file") is Colour.RED
    with pytest.raises(CheckpointFixError, match=r"builtins\.getattr"):
        load_pickle(pickle.dumps(Attribute(Colour, "__name__")), "file")


@pytest.mark.parametrize("name", ["package", "package.*", "package.", 3])
def test_only_exact_names_can_be_allowed(name, monkeypatch):
    monkeypatch.setenv(settings.ALLOW, "")
    with pytest.raises(CheckpointFixError, match="allow_globals"):
        allow_globals(name)


def test_a_module_admits_nothing_in_it(monkeypatch):
    monkeypatch.setenv(settings.ALLOW, "email.message")
    with pytest.raises(CheckpointFixError, match=r"'email\.message\.Message'"):
        load_pickle(b"cemail.message\nMessage\n.", "file")


@pytest.mark.parametrize("text", ["12", " 12\r\n\r\n", "\t0012\xa0\n", "Release\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tracker_as_people_type_it(text, encoding, tmp_path):
    (tmp_path / "tracker").write_bytes(text.encode(encoding))
    assert read_tracker(tmp_path / "tracker", None).lstrip("0") in ("12", "release")


@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8, b"\0\0", b"1 2", b"-1", b"1_0", b"\xff"])
def test_a_garbled_tracker_names_the_checkpoint_to_use(content, tmp_path):
    for name in ("iter_0000010", "iter_0000009", "iter_0000011"):
        shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / name)
    (tmp_path / "iter_0000011/__0_0.distcp").write_bytes(b"")
    (tmp_path / "tracker").write_bytes(content)
    with pytest.raises(CheckpointFixError, match=r"tracker .*whole .*iter_0000010$"):
        read_tracker(tmp_path / "tracker", None)


def test_a_load_path_without_a_checkpoint_warns(tmp_path, caplog):
    def warning(load, save=None, step=None):
        caplog.clear()
        warn_of_fresh_start(load, save, step)
        return caplog.text

    run = tmp_path / "run"
    assert "does not exist, so training starts from scratch" in warning(run, tmp_path / "other")
    assert not (warning(run, f"{run}/") or warning(None) or warning("msc://bucket/run"))
    (run / "iter_0000003").mkdir(parents=True)
    assert "holds iter_0000003 but no" in warning(run, run)
    assert not warning(run, step=3)
    assert "holds no checkpoint" in warning(tmp_path, run)
    (run / "iter_0000003/metadata.json").touch()
    assert "Load its parent folder" in warning(run / "iter_0000003", run)


def test_a_file_is_replaced_whole_through_its_link_and_keeps_its_mode(tmp_path):
    (real := tmp_path / "real").write_text("old")
    real.chmod(0o640)
    (link := tmp_path / "link").symlink_to(real)
    with pytest.raises(OSError, match="full"), replacing(link) as temporary, open(temporary, "w"):
        raise OSError("full")
    assert real.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with replacing(link) as temporary, open(temporary, "w") as file:
        file.write("new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


def test_object_stores_are_left_to_stock():
    assert not any(map(is_local, ["msc://profile/run", "msc:/profile/run", "s3://bucket", ""]))
    assert all(map(is_local, ["/data/a:/b", "run", "./12:30/run"]))
    with replacing("msc://profile/tracker") as name:
        assert name == "msc://profile/tracker"


def test_a_journal_cannot_lead_out_of_its_folder_nor_outlive_its_files(tmp_path):
    folder = shutil.copytree(TESTS / "samples/interrupted-v1", tmp_path / "a")
    recorded = json.loads((folder / "metadata.json").read_text())
    shutil.rmtree(folder / recorded["staging"])
    with pytest.raises(CheckpointFixError, match="is missing, and held a part"):
        journal.finish_interrupted_save(folder)
    (folder / "metadata.json").write_text(json.dumps(recorded | {"files": ["../b"]}))
    with pytest.raises(CheckpointFixError, match="is damaged"):
        journal.finish_interrupted_save(folder)


def test_a_sidecar_of_a_later_version_is_refused(tmp_path):
    folder = shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / "a")
    (folder / "ckpt_fix.json").write_text('{"version": 2}')
    with pytest.raises(CheckpointFixError, match="If a newer release wrote it, upgrade"):
        IndexedFolder(folder)


def test_every_flipped_bit_in_the_small_files_is_refused_by_name(tmp_path):
    folder = shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / "a")
    for name in ("metadata.json", "ckpt_fix.json"):
        content = (folder / name).read_bytes()
        for at in (at for at in range(len(content) * 8) if content[at // 8] not in b" \n"):
            spoiled = bytearray(content)
            spoiled[at // 8] ^= 1 << at % 8
            (folder / name).write_bytes(spoiled)
            with pytest.raises(CheckpointFixError, match=f"{name} is (damaged|truncated)"):
                check_config(folder)
        (folder / name).write_bytes(content)


def test_the_sidecar_outlives_the_line_end(tmp_path):
    folder = shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / "a")
    (folder / "metadata.json").write_text((folder / "metadata.json").read_text().strip())
    assert IndexedFolder(folder).verify(budget=10_000)
    shutil.copy(TESTS / "samples/interrupted-v1/common.pt", folder)
    with pytest.raises(CheckpointFixError, match=r"common\.pt is damaged or from another save"):
        IndexedFolder(folder).verify(budget=10_000)


@pytest.mark.parametrize(
    "content",
    [
        b"c_codecs\nencode\n(Vx\ntR0cemail.message\nMessage\n.",
        b"cbuiltins\ngetattr\n(cargparse\nNamespace\nVx\nNtR0cemail.message\nMessage\n.",
        b"cbuiltins\ngetattr\n(cpathlib\nPosixPath\nVtouch\ntR.",
    ],
)
def test_a_payload_that_the_scan_cannot_follow_is_not_trusted(content):
    assert pickle.loads(content)
    assert untrusted(names_in(content))


def test_plain_data_is_no_payload():
    assert not names_in(bytes(range(256))) and not names_in(b"")


def test_saving_an_unknown_class_to_a_legacy_file_warns(caplog, monkeypatch):
    monkeypatch.setattr("megatron_ckpt_fix.runtime.storage.unknown_names._warned", set())
    warn_of_untrusted_in_file({"model": {"w": BASE}, "optimizer": fractions.Fraction(1, 2)})
    assert caplog.text.strip().endswith("ALLOW=fractions.Fraction [trust]")


@pytest.mark.parametrize(("protocol", "is_inspected"), [(2, True), (4, False)])
def test_a_nested_payload_is_inspected_only_in_the_form_that_torch_writes(protocol, is_inspected):
    payload = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol)

    class Nested:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (payload,)

    assert (UNSEEN not in names_in(pickle.dumps(Nested()))) == is_inspected
