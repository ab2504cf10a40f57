"""Launches that meet a damaged run, with and without the variable. Both loops inherit these."""

import json
import os
import shutil

import pytest
from chosen_and_deleted import TRACKER, every, iterations, with_newer_saves
from interruption import interrupt
from support import command

from megatron_ckpt_fix.runtime.disk.torch_zip import archives

FIX, LATEST = "requeue-fails-again", "latest_train_state.pt"
THIRD, SIXTH = "iter_0000003", "iter_0000006"
more_runs = pytest.mark.full("it needs runs of its own")


def flip(shard):
    """In its largest tensor, where only a read of that tensor finds it."""
    with open(shard, "r+b") as file:
        found = archives(file, shard.stat().st_size)
        records = [(each, name) for each in found for name in each.storages()]
        archive, name = max(records, key=lambda record: record[0].size_of(record[1]))
        at = archive.position_of(name) + 3
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 64]), at)


def flip_on_last_rank(checkpoint):
    shards = sorted(checkpoint.glob("*.distcp")) or sorted(checkpoint.glob("mp_rank*/*.pt"))
    last = shards[-1].name.split("_")[2]
    flip(max((s for s in shards if s.name.split("_")[2] == last), key=lambda s: s.stat().st_size))


def flipping(*names):
    return lambda run: [flip_on_last_rank(run / name) for name in names]


def on_trackers(change):
    return lambda run: [change(tracker) for tracker in list(run.glob("latest_*"))]


def contents(run):
    return {path: path.is_file() and path.read_bytes() for path in run.rglob("*")}


def copy(loop, source, label, *spoilers):
    folder = shutil.copytree(loop.runs.folder_of(source), loop.runs.folder / f"{label}-load")
    for spoil in spoilers:
        spoil(folder)
    return folder


def requeue(loop, label, folder, *words, habit="recovering", **options):
    """It saves elsewhere, so that the folder shows what the recovery did."""
    return loop.run(label, *words, load=folder, habit=habit, **options)


def error_of(loop, label):
    """In full, where the result has it shortened."""
    kind = loop.runs.result(label).split()[0]
    logs = "".join(log.read_text() for log in loop.runs.folder.glob(f"{label}-????????/*.log"))
    return [line for line in logs.splitlines() if f"{kind}: " in line][-1]


def recovery_in(loop, label):
    (warning,) = loop.runs.warnings(label)
    assert warning.endswith("[storage]"), warning
    return warning


def garble_arguments(run):
    """The loops read the common state on each rank, before the load."""
    files = [run / SIXTH / "common.pt", *(run / SIXTH).glob("__*")]
    file = next(f for f in files if f.exists() and b"checkpoint_version" in f.read_bytes())
    file.write_bytes(file.read_bytes().replace(b"checkpoint_version", b"checkpoint_versiom"))


SIXTH_SPOILED = {
    "common": garble_arguments,
    "gone": lambda run: shutil.rmtree(run / SIXTH),
    "unfinished": lambda run: (run / SIXTH / "metadata.json").unlink(),
    "index": lambda run: (run / SIXTH / ".metadata").write_text("garbled"),
    "truncated": lambda run: os.truncate(run / SIXTH / "__0_0.distcp", 100),
    "emptied": lambda run: [shutil.rmtree(run / SIXTH), (run / SIXTH).mkdir()],
}
TRACKERS_SPOILED = {
    "missing": on_trackers(os.unlink),
    "empty": on_trackers(lambda tracker: tracker.write_text("")),
    "garbled": on_trackers(lambda tracker: tracker.write_bytes(b"\0\xff six")),
}


class Recovery:
    """Needs the fixture `loop`, a `Launches` whose runs have a straight one named "plain"."""

    @pytest.mark.sample(ranks=[2])
    @pytest.mark.parametrize("ranks", [1, 2])
    def test_damage_in_a_tensor_is_recovered_from(self, loop, ranks):
        straight = loop.run("two", ranks=2) if ranks == 2 else "plain"
        run = copy(loop, straight, f"flip-{ranks}", flipping(SIXTH))
        damaged = sorted(map(bytes, filter(None, contents(run / SIXTH).values())))
        label = requeue(loop, f"flip-{ranks}", run, ranks=ranks)
        assert loop.is_exact(label, straight, 4)
        warning = recovery_in(loop, label)
        assert f"{SIXTH}/__{ranks - 1}_" in warning and "unknown" not in warning
        assert f"resumes from {run / THIRD} at iteration 3, and loses 3 steps" in warning
        assert "resume verified: iteration 3" in loop.runs.ranks(label)[0]["notes"][0]
        assert iterations(run) == [3] and (run / TRACKER).read_text() == "3"
        assert sorted(filter(None, contents(run / f"set_aside.1.{SIXTH}").values())) == damaged
        if (run / THIRD / "train_state.pt").exists():
            assert (run / LATEST).read_bytes() == (run / THIRD / "train_state.pt").read_bytes()

    @more_runs
    def test_without_the_fix_every_requeue_fails(self, loop):
        run = copy(loop, "plain", "flip-off", flipping(SIXTH))
        assert "fails its CRC-32" in loop.runs.result(requeue(loop, "no-fix", run, disable=FIX))
        shutil.rmtree(run / SIXTH)
        error = error_of(loop, requeue(loop, "gone-off", run, disable=FIX))
        assert SIXTH in error and THIRD not in error

    @more_runs
    @pytest.mark.parametrize("kind", SIXTH_SPOILED)
    def test_each_kind_of_damage_is_recovered_from_or_explained(self, loop, kind):
        run = copy(loop, "plain", kind, SIXTH_SPOILED[kind])
        before = contents(run)
        error = error_of(loop, requeue(loop, f"{kind}-unasked", run, habit=None))
        assert f"`megatron-ckpt-fix rollback {run}`" in error and "_RECOVER=1" in error
        assert error.endswith(f"The newest whole ancestor is {run / THIRD}")
        assert contents(run) == before
        assert loop.is_exact(requeue(loop, f"{kind}-asked", run), "plain", 4)
        assert "loses 3 steps" in recovery_in(loop, f"{kind}-asked")

    @more_runs
    @pytest.mark.parametrize("name", ["train_state.pt", "run_config.yaml"])
    @pytest.mark.parametrize(
        "change", [os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)]
    )
    def test_bridges_own_files_count(self, loop, name, change):
        if not loop.is_bridge:
            pytest.skip("Megatron-LM resumes without them")
        label = f"{name}-{change is os.unlink}"
        run = copy(loop, "plain", label, lambda run: change(run / SIXTH / name))
        if name == "run_config.yaml" and change is os.unlink:
            error = error_of(loop, requeue(loop, f"{label}-unasked", run, habit=None))
            assert f"lost its {name}" in error and error.endswith(THIRD)
        assert loop.is_exact(requeue(loop, label, run), "plain", 4)
        assert name in recovery_in(loop, label)

    @more_runs
    @pytest.mark.parametrize("kind", TRACKERS_SPOILED)
    def test_a_lost_tracker_loses_no_step(self, loop, kind):
        run = copy(loop, loop.run("to-3", exit_interval=3), f"t-{kind}", TRACKERS_SPOILED[kind])
        pretrained = loop.runs.folder_of("plain")
        label = requeue(loop, f"t-{kind}", run, pretrained_checkpoint=pretrained)
        assert loop.is_exact(label, "plain", 4)
        assert f"{TRACKER} is {kind}" in recovery_in(loop, label)
        assert "loses 0 steps" in recovery_in(loop, label) and (run / TRACKER).read_text() == "3"

    @more_runs
    def test_a_save_cut_off_after_its_commit_keeps_its_ancestry(self, loop):
        run = copy(loop, loop.run("to-3", exit_interval=3), "journal", TRACKERS_SPOILED["missing"])
        interrupt(run / THIRD)
        assert loop.is_exact(requeue(loop, "journal", run), "plain", 4)
        assert "unknown" not in recovery_in(loop, "journal")

    @more_runs
    def test_a_missing_tracker_is_explained(self, loop):
        run = copy(loop, "plain", "unasked", TRACKERS_SPOILED["missing"])
        (warning,) = loop.runs.warnings(requeue(loop, "unasked", run, habit=None))
        assert f"_RECOVER=1. The newest whole ancestor is {run / SIXTH} [fresh-start]" in warning

    @more_runs
    @pytest.mark.parametrize("kind", ["flipped", *TRACKERS_SPOILED])
    def test_a_read_only_folder_is_left_as_it_is(self, loop, kind):
        spoilers = [flipping(SIXTH), TRACKERS_SPOILED.get(kind, id)]
        run = copy(loop, "plain", f"ro-{kind}", *spoilers)
        before = contents(run)
        label = requeue(loop, f"ro-{kind}", run, habit=f"recovering_read_only {run}")
        assert loop.is_exact(label, "plain", 4) and contents(run) == before
        assert "is read-only" in recovery_in(loop, label)

    @more_runs
    @pytest.mark.parametrize("kind", ["flipped", "missing"])
    def test_the_advice_follows_the_ancestry(self, loop, kind):
        """Iterations 4 and 6 are of an attempt that was thrown away, and 5 follows from 2."""
        first = loop.run("by-2", save_interval=2)
        again = loop.run("again", copy_of=first, ckpt_step=2, save_interval=5, exit_interval=5)
        spoil = TRACKERS_SPOILED.get(kind, id)
        run = copy(loop, again, f"b-{kind}", flipping("iter_0000005"), spoil)
        if kind == "flipped":
            error = loop.runs.result(requeue(loop, "b-unasked", run, habit=None))
            assert error.endswith(f"ancestor is {run / 'iter_0000002'}")
        assert loop.is_exact(requeue(loop, f"b-{kind}", run), "plain", 3)
        assert iterations(run) == [2, 4, 6]

    @more_runs
    def test_without_records_the_advice_names_the_abandoned_attempt(self, loop):
        off = {"disable": "ancestry-unrecorded"}
        first = loop.run("by-2-off", save_interval=2, **off)
        loop.run("again-off", copy_of=first, ckpt_step=2, save_interval=5, exit_interval=5, **off)
        run = copy(loop, "again-off", "b-off", flipping("iter_0000005"))
        error = loop.runs.result(requeue(loop, "b-off", run, habit=None))
        assert "The ancestry is unknown" in error and error.endswith("iter_0000004")

    @more_runs
    def test_stocks_checkpoints_are_chosen_by_number_up_to_the_tracker(self, loop):
        saved = loop.run("stock-by-2", save_interval=2, disable="storage,guard")
        fourth = "iter_0000004"
        run = copy(loop, saved, "numbered", flipping(fourth))
        (run / TRACKER).write_text("4")
        (run / LATEST).unlink(missing_ok=True)
        assert loop.is_exact(requeue(loop, "numbered", run), "plain", 3)
        assert "The ancestry is unknown" in recovery_in(loop, "numbered")

    @more_runs
    def test_non_persistent_checkpoints_are_ancestors(self, loop):
        with_newer_saves(loop)
        fifth = "non_persistent/iter_0000005"
        run = copy(loop, "mixed", "np", flipping(SIXTH, fifth))
        assert loop.is_exact(requeue(loop, "np", run, **every(1)), "plain", 5)
        assert "loses 2 steps" in recovery_in(loop, "np")
        assert loop.is_exact(requeue(loop, "np-next", run, habit=None, **every(1)), "plain", 5)
        assert loop.runs.warnings("np-next") == []

    @more_runs
    @pytest.mark.parametrize("name", [TRACKER, LATEST])
    def test_one_lost_tracker_of_the_non_persistent_saves_loses_nothing(self, loop, name):
        run = shutil.copytree(with_newer_saves(loop), loop.runs.folder / f"only-{name}-load")
        for path in (run / THIRD, run / SIXTH):
            shutil.rmtree(path)
        for path in (*run.glob("latest_*"), run / "ckpt_head.json", run / "non_persistent" / name):
            path.unlink(missing_ok=True)
        assert loop.is_exact(requeue(loop, f"only-{name}", run, **every(1)), "plain", 6)

    @more_runs
    def test_a_fork_may_name_its_folders_otherwise(self, loop):
        saved = loop.run("longer-names", habit="longer_folder_names", exit_interval=3)
        assert (loop.runs.folder_of(saved) / "iter_00000003").is_dir()
        label = requeue(loop, "longer-next", loop.runs.folder / saved, habit="longer_folder_names")
        assert loop.is_exact(label, "plain", 4)

    @more_runs
    def test_the_commands_find_a_non_persistent_folder_elsewhere(self, loop):
        run, other = loop.runs.folder / "apart", loop.runs.folder / "apart-others"
        options = every(1) | {"non_persistent_global_ckpt_dir": other}
        loop.run("apart", load=run, **options)
        flipping(SIXTH)(run)
        twin = shutil.copytree(run, loop.runs.folder / "apart-twin")
        for folder, expected in ((twin, twin / THIRD), (run, other / "iter_0000005")):
            found = json.loads(command("rollback", folder, "--json").stdout)
            assert found["checkpoint"] == str(expected)
        assert loop.is_exact(requeue(loop, "apart-next", run, **options), "plain", 6)
        assert loop.runs.warnings("apart-next") == []

    @more_runs
    def test_an_abandoned_non_persistent_checkpoint_is_passed_over(self, loop):
        first = loop.run("np-5", save_interval=2, exit_interval=5, **every(5))
        shutil.rmtree(loop.runs.folder_of(first) / "iter_0000005", ignore_errors=True)
        again = loop.run("np-again", copy_of=first, ckpt_step=2, exit_interval=3, **every(5))
        run = copy(loop, again, "np-left")
        assert iterations(run / "non_persistent") == [5]
        (warning,) = loop.runs.warnings(requeue(loop, "np-unasked", run, habit=None, **every(5)))
        assert f"the run was last at {run / THIRD}" in warning
        assert loop.is_exact(requeue(loop, "np-left", run, **every(5)), "plain", 4)

    @more_runs
    def test_it_stops_where_nothing_is_proven_or_nothing_is_left(self, loop):
        straight = loop.run("two", ranks=2)
        whole = copy(loop, straight, "eio")
        one = copy(loop, "plain", "one", flipping(SIXTH))
        both = copy(
            loop,
            "plain",
            "both",
            flipping(THIRD, SIXTH),
        )
        untracked = shutil.copytree(both, loop.runs.folder / "both-untracked")
        TRACKERS_SPOILED["missing"](untracked)
        eio = f"recovering_with_read_errors {SIXTH}/__1_0.distcp"
        for label, run, expected, options in (
            ("eio", whole, "Input/output error", {"habit": eio, "ranks": 2}),
            ("asked", one, "or in Megatron-LM and Bridge", {"ckpt_step": 6}),
            ("strict", one, "is set", {"habit": "recovering MEGATRON_CKPT_FIX_STRICT=storage"}),
            ("both", both, "found no whole checkpoint", {}),
            ("both-untracked-run", untracked, "found no whole checkpoint", {}),
        ):
            before = contents(run)
            assert expected in error_of(loop, requeue(loop, label, run, **options)), label
            assert contents(run) == before, label

    @more_runs
    def test_a_whole_run_and_a_first_launch_are_as_without_it(self, loop):
        run = copy(loop, loop.run("to-3", exit_interval=3), "whole")
        before = contents(run)
        assert loop.is_exact(requeue(loop, "whole", run), "plain", 4)
        assert loop.runs.warnings("whole") == [] and contents(run) == before
        (loop.runs.folder / "first" / THIRD / ".ckpt-fix.staging-0").mkdir(parents=True)
        assert loop.is_exact(requeue(loop, "first", loop.runs.folder / "first"), "plain", 1)

    @more_runs
    def test_errors_are_shared_without_validation(self, loop, release):
        if loop.is_bridge or release < "0.19":
            pytest.skip("only later releases of Megatron-LM can turn it off")
        words = ["--no-ckpt-load-validate-sharding-integrity"]
        run = copy(loop, loop.run("two", ranks=2), "lax", flipping(SIXTH))
        assert loop.is_exact(requeue(loop, "lax", run, *words, ranks=2), "two", 4)

    @more_runs
    @pytest.mark.parametrize("kind", ["index", "missing"])
    def test_arguments_come_from_an_ancestor(self, loop, kind):
        if loop.is_bridge:
            pytest.skip("it takes none from a checkpoint")
        spoilers = SIXTH_SPOILED["unfinished"], (SIXTH_SPOILED | TRACKERS_SPOILED)[kind]
        run = copy(loop, "plain", f"args-{kind}", *spoilers)
        words = "--use-checkpoint-args", "--no-use-tokenizer-model-from-checkpoint-args"
        assert loop.is_exact(requeue(loop, f"args-{kind}", run, *words), "plain", 4)

    @more_runs
    @pytest.mark.parametrize("kind", ["flipped", "removed", "missing"])
    def test_the_legacy_format_is_recovered_too(self, loop, kind):
        if loop.is_bridge:
            pytest.skip("it has no such format")
        words, file = ("--ckpt-format", "torch"), f"{SIXTH}/mp_rank_00/distrib_optim.pt"
        straight = loop.run("old-format", *words, ranks=2)
        spoil = os.unlink if kind == "removed" else flip
        spoilers = lambda run: spoil(run / file), TRACKERS_SPOILED.get(kind, id)
        run = copy(loop, straight, f"old-{kind}", *spoilers)
        if kind == "flipped":
            label = requeue(loop, "old-unasked", run, *words, ranks=2, habit=None)
            assert error_of(loop, label).endswith(f"that looks complete is {run / THIRD}")
        label = requeue(loop, f"old-{kind}", run, *words, ranks=2)
        assert loop.is_exact(label, straight, 4)
        assert file in recovery_in(loop, label) and "unknown" not in recovery_in(loop, label)
