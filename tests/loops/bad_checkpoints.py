"""Runs that meet a cut-off save, a spoiled file or a wrong path. Both loops take the same ones."""

import json

from expectations import CAUGHT
from resumes import EXACT, FIXED
from support import command

TRACKER, LATEST = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
IN_PLACE, MISREAD = "tracker-written-in-place", "tracker-misread"
EXIT, WRONG_PATH = "failed-load-exits-zero", "wrong-load-path-starts-fresh"
TRAIN_STATE = "train-state-read-unchecked"
AT_STEP_3 = {TRACKER: "3", LATEST: None}


def add_runs(runs, saved, has_train_state):
    """`saved` is a whole run with the fixes."""
    for name in [TRACKER, *[LATEST, "run_config.yaml"] * has_train_state]:
        runs.save(f"cut-{name}", FIXED, die_on=name)
        overruling = {LATEST: None} if name == TRACKER else None  # It names step 6 by then.
        runs.resume_latest(f"after-{name}", saved, f"cut-{name}", FIXED, overruling)
    runs.save("cut-off", IN_PLACE, die_on=TRACKER)
    for label, disable, spoil in (
        ("typed", FIXED, {TRACKER: "\ufeff 3\r\n"}),
        ("typed-off", MISREAD, {TRACKER: "\ufeff 3\r\n"}),
        ("empty", FIXED, {TRACKER: ""}),
        ("empty-off", f"{MISREAD},{EXIT}", {TRACKER: ""}),
        ("unfinished", FIXED, {TRACKER: "6", "iter_0000006/metadata.json": None}),
    ):
        runs.resume_latest(label, saved, saved, disable, spoil | {LATEST: None})
    runs.resume_latest("mistyped", saved, "nowhere", FIXED)
    runs.resume_latest("mistyped-off", saved, "nowhere", WRONG_PATH)
    if has_train_state:
        for kind in ("flip", "marker"):
            runs.resume_latest(kind, saved, saved, FIXED, {"**/*train_state.pt": kind})
        flipped = AT_STEP_3 | {"iter_*/train_state.pt": "flip"}
        runs.resume_latest("flip-off", saved, saved, TRAIN_STATE, flipped)


class BadCheckpoints:
    """Tests of those runs. A subclass gives the fixtures `bad` and `has_train_state`."""

    def test_a_save_cut_off_at_its_trackers_resumes_exactly(self, bad, has_train_state):
        assert "status [9]" in bad.result(f"cut-{TRACKER}")
        assert (bad.folder_of("cut-off") / TRACKER).read_text() == ""
        assert (bad.folder_of(f"cut-{TRACKER}") / TRACKER).read_text() == "3"
        for name in [TRACKER, *[LATEST, "run_config.yaml"] * has_train_state]:
            assert bad.verdict(f"after-{name}") == EXACT

    def test_trackers_are_replaced_only_once_all_is_durable(self, bad):
        trackers = list((bad.folder_of("plain")).glob("latest_*"))
        found = bad.ranks("plain")[0]["not durable"]  # Some releases save the last step twice.
        assert len(found) >= 2 * len(trackers) > 0 and not any(found)

    def test_the_offline_commands_read_the_loops_folders(self, bad):
        found = json.loads(command("inspect", bad.folder_of("plain"), "--json").stdout)
        assert (found["iteration"], found["optimizer"]["steps"]) == (6, [6])
        assert (found["layout"]["tensor"], found["layout"]["pipeline"]) == (1, 1)
        found = json.loads(command("check", bad.folder_of("plain"), "--json").stdout)
        assert (found["findings"], found["notes"]) == ([], [])
        assert command("check", bad.folder_of("unfinished")).stdout.startswith("damaged: ")

    def test_a_typed_tracker_works(self, bad):
        assert bad.verdict("typed") == EXACT
        assert "SystemExit in read_metadata: The checkpoint could not be" in bad.result("typed-off")

    def test_an_empty_tracker_is_an_error_where_stock_exits_with_0(self, bad):
        assert f"{TRACKER} is empty" in bad.result("empty")
        assert bad.result("empty").endswith("iter_0000006")
        assert bad.result("empty-off") == "SystemExit in read_metadata"

    def test_an_unfinished_save_is_refused(self, bad):
        assert "iter_0000006 is an unfinished save" in bad.result("unfinished")
        assert bad.result("unfinished").endswith("iter_0000003")

    def test_a_mistyped_path_warns(self, bad):
        (warning,) = bad.warnings("mistyped")
        assert "nowhere does not exist, so training starts from scratch" in warning
        assert bad.warnings("mistyped-off") == []

    def test_the_train_state_is_checked(self, bad, has_train_state):
        assert ("flip" in bad) == has_train_state
        if has_train_state:
            assert "train_state.pt is damaged" in bad.result("flip")
            CAUGHT[TRAIN_STATE].check(bad.warnings("flip-off"))  # It trains on from another step.
            assert "ALLOW=fractions.Fraction" in bad.result("marker")
