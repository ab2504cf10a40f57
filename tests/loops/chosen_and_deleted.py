"""Which checkpoint a job loads, and which ones its saves delete. Both loops inherit these tests."""

import shutil

import pytest
from expectations import at_least
from resumes import FIXED

STEP, UNTRACKED = "ckpt-step-overruled", "untracked-resume-starts-over"
RETENTION = "retention-removes-tracked"
TRACKER = "latest_checkpointed_iteration.txt"
more_runs = pytest.mark.full("it needs runs of its own")


def every(interval):
    return {"non_persistent_ckpt_type": "global", "non_persistent_save_interval": interval}


def iterations(folder):
    return sorted(int(each.name[5:]) for each in folder.glob("iter_???????"))


def with_newer_saves(loop):
    """Iterations 3 and 6 are persistent, and 4 and 5 are not."""
    return loop.runs.folder_of(loop.run("mixed", **every(1)))


class ChosenAndDeleted:
    """Needs the fixture `loop`, a `Launches` whose runs have a straight one named "plain"."""

    def test_the_step_asked_for_wins_over_a_newer_save(self, loop):
        loop.run("step-3", load=with_newer_saves(loop), ckpt_step=3, **every(1))
        assert loop.is_exact("step-3", "plain", 4) and loop.runs.warnings("step-3") == []

    @more_runs
    def test_without_the_fix_the_newer_save_wins(self, loop, release):
        loop.run("step-3-off", load=with_newer_saves(loop), ckpt_step=3, disable=STEP, **every(1))
        is_repaired = loop.is_bridge and at_least(release, "0.21.0")
        assert loop.is_exact("step-3-off", "plain", 4 if is_repaired else 6)

    @more_runs
    @pytest.mark.parametrize("step", [4, 5])
    def test_a_step_may_be_a_non_persistent_one(self, loop, step):
        label = loop.run(f"step-{step}", load=with_newer_saves(loop), ckpt_step=step, **every(1))
        assert loop.is_exact(label, "plain", step + 1)
        assert "resume verified" in loop.runs.note(label)

    @more_runs
    def test_a_step_that_is_nowhere_is_refused(self, loop):
        loop.run("step-1", load=with_newer_saves(loop), ckpt_step=1, **every(1))
        assert "ckpt_step" in loop.runs.result("step-1")

    @more_runs
    def test_a_run_without_a_tracker_does_not_start_over(self, loop):
        folder = loop.runs.folder / "no-tracker"
        shutil.copytree(with_newer_saves(loop), folder)
        for tracker in folder.glob("latest_*"):
            tracker.unlink()
        given = {"load": folder, "pretrained_checkpoint": loop.runs.folder_of("plain")}
        assert loop.is_exact(loop.run("untracked", **given, **every(1)), "plain", 6)
        assert loop.is_exact(loop.run("untracked-3", ckpt_step=3, **given), "plain", 4)
        loop.run("untracked-off", ckpt_step=3, disable=UNTRACKED, **given)
        assert len(loop.steps("untracked-off")[0]) == 6

    @more_runs
    def test_retention_keeps_the_tracked_checkpoint(self, loop):
        """A rollback has left a later iteration. Megatron-LM cleans up before it saves."""
        for label, disable in (("rolled-back", FIXED), ("rolled-back-off", RETENTION)):
            folder = loop.runs.folder / label
            if loop.is_bridge:
                (folder / "iter_0000009").mkdir(parents=True)
                loop.run(label, disable=disable, most_recent_k=1)
            else:
                (folder := folder / "non_persistent").mkdir(parents=True)
                (folder / "iter_0000009").mkdir()
                loop.run(label, disable=disable, habit="die_before_saving_step_2", **every(1))
            assert (int((folder / TRACKER).read_text()) in iterations(folder)) == (disable == FIXED)

    @more_runs
    def test_retention_keeps_what_asynchronous_saves_need(self, loop, release):
        """That is the tracked checkpoint, and those that the tracker is about to name."""
        if at_least(release, "0.20.1"):
            pytest.skip("only nvidia-resiliency-ext saves asynchronously there")
        given = {"async_strategy": "mcore"} if at_least(release, "0.17.1") else {}
        if loop.is_bridge:
            words, inner = [], ""
            given |= {"async_save": True, "save_interval": 1, "most_recent_k": 1}
        else:
            words, inner = ["--async-save", "--use-persistent-ckpt-worker"], "non_persistent"
            given |= every(1)
        for label, disable in (("slow", FIXED), ("slow-off", RETENTION)):
            loop.run(label, *words, disable=disable, habit="slow_saves", **given)
            loop.runs.ranks("slow")
            assert (loop.runs.folder / label / inner / "harmed").exists() == (disable != FIXED)
        assert loop.is_exact("slow", "plain", 1)
        assert iterations(loop.runs.folder / "slow" / inner)[-1] == (6 if loop.is_bridge else 5)


class InMegatronLM(ChosenAndDeleted):
    @more_runs
    def test_a_step_may_be_one_of_the_pretrained_checkpoint(self, loop):
        folder = loop.runs.folder / "only-newer"
        shutil.copytree(with_newer_saves(loop) / "non_persistent", folder / "non_persistent")
        given = {"load": folder, "pretrained_checkpoint": loop.runs.folder_of("plain")}
        assert len(loop.steps(loop.run("pretrained-6", ckpt_step=6, **given, **every(1)))[0]) == 6

    @more_runs
    def test_the_arguments_come_from_the_step_asked_for(self, loop):
        folder = loop.runs.folder / "other-arguments"
        shutil.copytree(with_newer_saves(loop), folder)
        shutil.rmtree(folder / "non_persistent")
        wider = loop.runs.folder_of(loop.run("wider", ffn_hidden_size=64, **every(5)))
        shutil.copytree(wider / "non_persistent", folder / "non_persistent")
        words = "--use-checkpoint-args", "--no-use-tokenizer-model-from-checkpoint-args"
        loop.run("own-arguments", *words, load=folder, ckpt_step=3, **every(5))
        assert loop.is_exact("own-arguments", "plain", 4)

    @more_runs
    @pytest.mark.parametrize("format", ["torch_dist", "torch"])
    def test_step_0_is_loaded_if_it_exists(self, loop, format):
        """Iteration 3 under the name of 0 stands for a save before the first step."""
        straight = loop.run(f"zero-{format}", ckpt_format=format)
        given = {"load": loop.runs.folder_of(straight), "ckpt_step": 0, "ckpt_format": format}
        absent = loop.run(f"no-zero-{format}", **given)
        assert loop.steps(absent) == [[]] and "0 is ignored" in loop.runs.warnings(absent)[0]
        (given["load"] / "iter_0000003").rename(given["load"] / "iter_0000000")
        found = loop.steps(loop.run(f"from-zero-{format}", **given))[0]
        for part in ("first moments", "steps"):
            assert found[0][part] == loop.steps(straight)[0][3][part]
        assert loop.steps(loop.run(f"zero-off-{format}", disable=STEP, **given)) == [[]]

    @more_runs
    def test_a_step_wins_over_a_tracker_that_says_release(self, loop):
        folder = loop.runs.folder / "released"
        shutil.copytree(loop.runs.folder_of("plain"), folder)
        (folder / "iter_0000006").rename(folder / "release")
        (folder / "latest_train_state.pt").unlink(missing_ok=True)
        (folder / TRACKER).write_text("release")
        assert loop.is_exact(loop.run("unreleased", load=folder, ckpt_step=3), "plain", 4)

    @more_runs
    def test_a_non_persistent_save_deletes_no_persistent_checkpoint(self, loop):
        """A run that ends at step 4 saves it both ways, and is then made longer."""
        given = {"save_interval": 100, "save_retain_interval": 100, **every(1)}
        given["lr_decay_iters"] = 6
        words = ["--override-opt-param-scheduler"]
        loop.run("short", train_iters=4, **given)
        for label, disable in (("longer", FIXED), ("longer-off", RETENTION)):
            loop.run(label, *words, copy_of="short", disable=disable, exit_interval=6, **given)
            folder = loop.runs.folder / label
            assert (folder / TRACKER).read_text() == "4"
            assert iterations(folder) == ([4] if disable == FIXED else [])


class InBridge(ChosenAndDeleted):
    @more_runs
    @pytest.mark.parametrize("kept", [0, 1, 2])
    def test_nested_folders_take_no_checkpoints_place(self, loop, kept):
        folder = loop.runs.folder / f"nested-{kept}"
        for name in ("energon/iter_0000006", "iter_0000001.bak"):
            (folder / name).mkdir(parents=True)
        loop.runs.ranks(loop.run(folder.name, most_recent_k=kept, **every(5)))
        assert iterations(folder)[-max(kept, 1) :] == [3, 6][-max(kept, 1) :]
        assert kept != 1 or iterations(folder) == [6]
        assert not kept or iterations(folder / "energon") == [6]
        assert iterations(folder / "non_persistent") == [5]

    @more_runs
    def test_a_save_after_a_rollback_deletes_no_later_checkpoint(self, loop):
        given = {"ckpt_step": 3, "save_interval": 1, "exit_interval": 4}
        loop.run("retained", copy_of="plain", save_retain_interval=100, **given)
        assert iterations(loop.runs.folder / "retained") == [3, 4, 6]
