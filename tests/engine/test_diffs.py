"""Diffs that quote earlier patches only where they must, as git and GNU patch take them."""

import random
import subprocess

import pytest

from megatron_ckpt_fix.engine.diffs import FileHistory

TOOLS = ["git apply", "patch -p1 --fuzz=0 --no-backup-if-mismatch"]


def apply(tool, folder, text, diffs):
    file = folder / "file"
    file.unlink(missing_ok=True)
    if text is not None:
        file.write_bytes(text.encode())
    for diff in diffs:
        done = subprocess.run(tool.split(), input=diff.encode(), cwd=folder, capture_output=True)
        assert done.returncode == 0, (done.stdout, done.stderr, diff)
    return file.read_bytes().decode() if file.exists() else None


@pytest.mark.parametrize("tool", TOOLS)
def test_two_insertions_at_one_spot_do_not_need_each_other(tool, tmp_path):
    stock = "".join(f"{letter}\n" for letter in "abcdefghij")
    history = FileHistory("file", stock)
    history.diff("first", stock.replace("f\n", "1\nf\n"))
    diff, needs = history.diff("second", stock.replace("f\n", "1\n2\nf\n"))
    assert needs == set()
    assert apply(tool, tmp_path, stock, [diff]) == stock.replace("f\n", "2\nf\n")


def test_a_change_that_only_an_earlier_patch_locates_needs_that_patch():
    history = FileHistory("file", "a\nb\n" * 8)
    history.diff("first", "a\nb\n" * 4 + "1\n" + "a\nb\n" * 4)
    assert history.diff("second", "a\nb\n" * 4 + "1\n2\n" + "a\nb\n" * 4)[1] == {"first"}


@pytest.mark.parametrize(("needed", "quoted"), [(set(), "below"), ({"above"}, "above")])
def test_of_two_patches_that_locate_a_change_one_that_is_needed_anyway_is_quoted(needed, quoted):
    half = "a\nb\n" * 4
    history = FileHistory("file", f"{half}a\n{half}")
    history.diff("above", f"{half}1\na\n{half}")
    history.diff("below", f"{half}1\na\n3\n{half}")
    assert history.diff("between", f"{half}1\n2\na\n3\n{half}", needed)[1] == {quoted}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_file_is_created_and_removed(tool, tmp_path):
    history = FileHistory("file", None)
    (created, _), (removed, needs) = history.diff("first", "a\nb"), history.diff("second", None)
    assert apply(tool, tmp_path, None, [created]) == "a\nb"
    assert apply(tool, tmp_path, None, [created, removed]) is None and needs == {"first"}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_random_series_gives_its_text_and_each_diff_applies_with_what_it_needs(tool, tmp_path):
    for seed in range(25):
        chance = random.Random(seed)
        lines = [f"line {number}\n" for number in range(30)]
        stock, diffs, needs = "".join(lines), {}, {}
        history = FileHistory("file", stock)
        for patch in "abcde":
            for edit in range(2):
                at = chance.randrange(len(lines) + 1)
                lines[at : at + chance.randrange(3)] = [f"{patch}{edit}\n"][
                    : chance.randrange(edit, 2)
                ]
            diffs[patch], direct = history.diff(patch, "".join(lines))
            needs[patch] = {patch}.union(*(needs[other] for other in direct))
        assert apply(tool, tmp_path, stock, diffs.values()) == "".join(lines), seed
        assert "e1\n" in apply(tool, tmp_path, stock, [diffs[p] for p in sorted(needs["e"])]), seed
