"""What a load keeps of its small files, and the index's bytes."""

import contextvars
import io
import runpy
import sys
import zlib
from unittest import mock

from megatron_ckpt_fix.runtime.disk import crc, index_file, remembered
from megatron_ckpt_fix.runtime.disk.overwrites import Watch
from megatron_ckpt_fix.runtime.paths import COMMON_KEY


def test_a_file_is_read_again_at_the_next_load_or_once_it_has_changed(tmp_path):
    file, reads = tmp_path / "metadata.json", []

    def recalled():
        return remembered.recall(file, lambda: reads.append(1) or file.read_text()), len(reads)

    def work():
        file.write_text("old")
        remembered.start(tmp_path / "another")
        assert [recalled(), recalled()] == [("old", 1), ("old", 2)]
        remembered.hold(tmp_path)
        assert recalled() == ("old", 3)
        remembered.start(tmp_path)
        assert recalled() == ("old", 3)
        (tmp_path / "next").write_text("new")
        (tmp_path / "next").replace(file)
        assert [recalled(), recalled()] == [("new", 4)] * 2
        remembered.release()
        remembered.start(tmp_path)
        assert recalled() == ("new", 5)

    contextvars.Context().run(work)


def test_a_file_that_cannot_be_opened_has_not_changed(tmp_path):
    (tmp_path / ".metadata").touch()
    with mock.patch("os.open", side_effect=PermissionError):
        (watch := Watch(tmp_path)).note([".metadata"])
        assert not watch.has_changed(opening_all=True)
        (tmp_path / ".metadata").write_text("longer")
        assert watch.has_changed()


def test_a_patched_tree_needs_no_zlib_ng():
    with mock.patch.dict(sys.modules, {"zlib_ng.zlib_ng": None}):
        assert runpy.run_path(crc.__file__)["crc32"] is zlib.crc32
    assert crc.crc32 is not zlib.crc32 and crc.crc32(b"bytes", 7) == zlib.crc32(b"bytes", 7)


def test_an_index_may_be_cut_into_blocks_anywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(index_file, "_BLOCK", 32)
    for gap in range(40):
        for key in (COMMON_KEY, COMMON_KEY[:-1]):
            (path := tmp_path / ".metadata").write_bytes(content := f"{'.' * gap}{key}..".encode())
            with open(path, "rb") as file:
                held = index_file.Content(path, file)
            expected = len(content), zlib.crc32(content), key == COMMON_KEY
            assert held.summary == index_file.summary(path) == expected
            assert b"".join(iter(io.BufferedReader(held, 7).read1, b"")) == content
