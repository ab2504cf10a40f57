"""Kills, write errors, dead writers and damaged files: nothing is lost, and nothing is silent."""

import re
from collections import Counter
from pathlib import Path

import pytest
from expectations import at_least
from support import Jobs

pytestmark = [pytest.mark.release, pytest.mark.job]


@pytest.fixture(scope="module")
def campaign(request, tmp_path_factory, resiliency):
    size = "full" if request.config.getoption("--all-faults") else "sample"
    folder = tmp_path_factory.mktemp("faults")
    with Jobs("campaign.py", folder, size, path=resiliency) as jobs:
        yield jobs
        if size == "full":
            print_counts(jobs)


def print_counts(found):
    """The figures of docs/support.md."""
    cases = found["saves"] + found["saves without fixes"]
    counts = Counter(
        (f"off: {c['disable'] or 'none'}", c["kind"], word(c["loaded"])) for c in cases
    )
    counts.update(
        (
            f"damaged, saved by {case['writer']}, loaded by {loader}",
            word(case[f"loaded by {loader}"]),
        )
        for case in found["damages"]
        for loader in ("ours", "stock")
    )
    print(*(f"\n{count:4} {' / '.join(key)}" for key, count in sorted(counts.items())))


def word(outcome):
    return (
        outcome.partition(":")[0]
        if outcome.startswith(("old", "new", "wrong", "refused"))
        else "error"
    )


def saves(campaign, *kinds, disable=""):
    cases = campaign["saves without fixes" if disable else "saves"]
    cases = [case for case in cases if case["disable"].partition(",")[0] == disable]
    cases = [case for case in cases if not kinds or case["kind"] in kinds]
    assert cases
    return cases


def test_a_folder_loads_as_the_old_checkpoint_or_the_new_one(campaign):
    assert {case["loaded"] for case in saves(campaign) if not case["first"]} == {"old", "new"}
    assert any(case["journal"] for case in saves(campaign, "kill"))


def test_a_first_save_is_whole_or_refused_as_unfinished(campaign):
    others = [c["loaded"] for c in saves(campaign) if c["first"] and c["loaded"] != "new"]
    assert others
    for outcome in others:
        # Cut off before its first trace, the folder holds only the user's files.
        assert "is an unfinished save" in outcome or "not a distributed checkpoint" in outcome
    # A save that fails, and is not killed, removes its traces.
    kills = [c for c in saves(campaign) if c["first"] and "kill" in c["kind"]]
    cut_off = [case["loaded"] for case in kills if case["loaded"] != "new"]
    assert sum("is an unfinished save" in outcome for outcome in cut_off) > 0.7 * len(cut_off)


def test_a_save_returns_on_all_ranks_with_the_new_checkpoint_or_raises_on_all(campaign):
    for case in saves(campaign):
        assert case["ended"] != "hung", case
        if case["ended"] == "killed":
            assert "kill" in case["kind"], case
        else:
            assert all(case["ended"]) or (not any(case["ended"]) and case["loaded"] == "new"), case
    assert not any(any(case["ended"]) for case in saves(campaign, "nothing"))


def test_a_full_disk_or_a_dead_writer_is_an_error(campaign, release):
    for case in saves(campaign, "size limit", "dead writer"):
        has_no_writer = case["kind"] == "dead writer" and case["mode"] == "sync"
        if not (has_no_writer and at_least(release, "0.17.1")):
            assert all(case["ended"]) and case["loaded"] != "new", case


def test_other_files_survive_and_the_next_save_clears_ours(campaign):
    assert all(case["theirs"] for case in saves(campaign))
    again = [case["again"] for case in saves(campaign) if "again" in case]
    assert {outcome for outcome, _ in again} == {"old"}
    for _, names in again:
        assert {"notes.txt", "tokenizer"} <= set(names)
        assert not [name for name in names if name.startswith((".ckpt-fix", "__1_"))]


def test_without_the_fixes_checkpoints_are_lost_and_ranks_hang(campaign):
    assert {c["loaded"] for c in saves(campaign, "kill", disable="all")} - {"old", "new"}
    (overwritten,) = saves(campaign, disable="save-overwrites-in-place")
    assert overwritten["loaded"].startswith("refused")
    assert [c["ended"] for c in saves(campaign, disable="failed-writer-hangs")] == ["hung"]


def test_stock_loads_what_we_save(campaign):
    assert campaign["intact"] == {"ours": "new", "stock": "new"}


def test_damage_is_refused_by_name_or_changes_nothing(campaign):
    for case in campaign["damages"]:
        outcome, file = case["loaded by ours"], Path(case["file"])
        if case["writer"] == "stock" and case["kind"] == "foreign":
            continue  # Only the sidecar can tell.
        if outcome == "new":
            holds_state = file.name not in ("metadata.json", "ckpt_fix.json", "ckpt_ancestry.json")
            assert not (holds_state and case["kind"] in ("missing", "truncated", "all zeroed")), (
                case
            )
        elif case["writer"] == "stock" and file.name in (".metadata", "metadata.json"):
            # These have no checksum, so a changed word may only trip Megatron's own checks.
            assert outcome not in ("old", "wrong"), case
        else:
            assert outcome.startswith("refused") and file.name in outcome, case
            older = file.parents[1] / "iter_1"
            assert re.search(f"newest whole (ancestor|checkpoint) is {older}$", outcome), case


def test_stock_loads_damage_silently(campaign):
    silent = {c["kind"] for c in campaign["damages"] if c["loaded by stock"] == "wrong"}
    assert silent >= {"flipped", "foreign"}


def test_only_the_sidecar_tells_a_foreign_shard(campaign):
    cases = [c for c in campaign["damages"] if c["kind"] == "foreign" and "distcp" in c["file"]]
    found = {(case["writer"], word(case["loaded by ours"])) for case in cases}
    assert found == {("ours", "refused"), ("stock", "wrong")}
