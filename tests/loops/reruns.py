"""Checkpoints with the state of the rerun state machine. Both loops inherit these tests."""

import pytest
from expectations import CAUGHT, at_least

MOVED_ON = "rerun-save-has-moved-on"
SHARDS = "rerun-shards-misrequested"
ON = {"rerun_mode": "validate_results"}
REPLAY = "replay_on_another_node"
EXPERTS_IN_LM = """--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type allgather
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias"""
EXPERTS_IN_BRIDGE = """model.num_moe_experts=4 model.moe_ffn_hidden_size=32
    model.add_bias_linear=False model.moe_token_dispatcher_type='allgather'
    model.moe_router_score_function='sigmoid' model.moe_router_enable_expert_bias=True"""
more_runs = pytest.mark.full("it needs runs of its own")


def interrupted(loop, label, *words, habit="odd_step_5", **options):
    loop.run(label, *words, habit=habit, **ON, **options)
    assert loop.runs.result(label).startswith("SystemExit"), loop.runs.result(label)
    return loop.runs.folder / label


def is_verified(loop, label):
    return "resume verified" in loop.runs.note(label)


class Reruns:
    """Needs the fixture `loop`, a `Launches` whose runs have a straight one named "plain"."""

    def test_a_save_in_the_middle_of_a_step_resumes_exactly(self, loop):
        loop.run("replayed", load=interrupted(loop, "odd"), habit=REPLAY, **ON)
        assert loop.is_exact("replayed", "plain", 5) and is_verified(loop, "replayed")

    @more_runs
    def test_without_the_fix_the_replay_has_other_dropout_and_both_warn(self, loop):
        folder = interrupted(loop, "odd-off", disable=MOVED_ON)
        loop.run("replayed-off", load=folder, habit=REPLAY, disable=MOVED_ON, **ON)
        assert not loop.is_exact("replayed-off", "plain", 5)
        CAUGHT[MOVED_ON].check([loop.runs.alarm("replayed-off", "state")])
        loop.run("replayed-later", load=folder, habit=REPLAY, **ON)
        assert "changed the model-parallel random" in loop.runs.warnings("replayed-later")[0]

    @more_runs
    def test_without_dropout_stocks_save_raises_no_alarm(self, loop):
        words = "--hidden-dropout", "0", "--attention-dropout", "0"
        if loop.is_bridge:
            words = "model.hidden_dropout=0.0", "model.attention_dropout=0.0"
        folder = interrupted(loop, "calm-odd", *words, disable=MOVED_ON)
        loop.run("calm-replayed", *words, load=folder, habit=REPLAY, **ON)
        assert loop.is_exact("calm-replayed", loop.run("calm", *words), 5)
        assert is_verified(loop, "calm-replayed")

    @more_runs
    def test_stock_replays_our_save_exactly(self, loop):
        loop.run(
            "replayed-unfixed", load=interrupted(loop, "odd"), habit=REPLAY, disable=MOVED_ON, **ON
        )
        assert loop.is_exact("replayed-unfixed", "plain", 5)

    @more_runs
    def test_the_step_is_exact_on_two_ranks_with_any_mode(self, loop):
        folder, straight = interrupted(loop, "odd-2", ranks=2), loop.run("two", ranks=2, **ON)
        for mode in ("validate_results", "disabled"):
            label = loop.run(f"{mode}-2", load=folder, ranks=2, habit=REPLAY, rerun_mode=mode)
            assert loop.is_exact(label, straight, 5) and is_verified(loop, label)

    @more_runs
    def test_an_expert_bias_is_rewound_over_a_regular_checkpoint_and_else_named(
        self, loop, release
    ):
        if not (loop.is_bridge or at_least(release, "0.19.2")):
            pytest.skip("the example builds no experts there")
        words = (EXPERTS_IN_BRIDGE if loop.is_bridge else EXPERTS_IN_LM).split()
        straight = loop.run("experts", *words)
        over = interrupted(loop, "experts-4", *words, habit="odd_step_4")
        loop.run("experts-over", *words, load=over, habit=REPLAY, **ON)
        assert loop.is_exact("experts-over", straight, 4) and is_verified(loop, "experts-over")

        between = interrupted(loop, "experts-5", *words)
        loop.run("experts-between", *words, load=between, habit=REPLAY, **ON)
        assert not loop.is_exact("experts-between", straight, 5)
        of_fix, of_guard = loop.runs.warnings("experts-between")
        assert "expert bias" in of_fix and "buffers had already changed" in of_guard

    @more_runs
    def test_a_save_after_a_transient_fault_resumes_exactly(self, loop):
        folder = interrupted(loop, "transient", habit="transient_fault_in_step_5")
        loop.run("after-transient", load=folder, **ON)
        assert loop.is_exact("after-transient", "plain", 5) and is_verified(loop, "after-transient")
        loop.run("after-transient-off", load=folder, disable="rerun-state-misapplied", **ON)
        assert "TypeError in _restore_state" in loop.runs.result("after-transient-off")

    @more_runs
    def test_an_interrupted_step_gets_its_batches_again(self, loop):
        given = {"load": interrupted(loop, "odd"), "habit": "replay_with_a_loader_one_step_ahead"}
        for mode in ("validate_results", "disabled"):
            assert loop.is_exact(loop.run(f"ahead-{mode}", rerun_mode=mode, **given), "plain", 5)
        loop.run("ahead-off", disable="rerun-drops-batches", **given, **ON)
        assert not loop.is_exact("ahead-off", "plain", 5)

    @more_runs
    def test_idle_rerun_state_is_exact_under_raise_all(self, loop):
        given = {"load": loop.runs.folder_of(loop.run("idle", **ON)), "ckpt_step": 3}
        for mode in ("validate_results", "disabled"):
            label = f"strict-{mode}"
            loop.run(label, rerun_mode=mode, dist_ckpt_strictness="raise_all", **given)
            assert loop.is_exact(label, "plain", 4) and is_verified(loop, label)

    @more_runs
    @pytest.mark.parametrize("mode", ["disabled", "report_determinism_stats"])
    def test_the_mode_of_the_save_does_not_matter(self, loop, mode):
        """Only the configured mode would save at an odd result."""
        if mode != "disabled" and not loop.is_bridge:
            pytest.skip("Megatron-LM's parser does not take that mode's name")
        given = {"load": loop.runs.folder_of(loop.run(mode, rerun_mode=mode)), "ckpt_step": 3}
        folder = interrupted(loop, f"from-{mode}", dist_ckpt_strictness="raise_all", **given)
        assert (folder / "iter_0000004").is_dir()

    @more_runs
    @pytest.mark.parametrize("strictness", ["raise_all", "assume_ok_unexpected"])
    def test_the_rerun_state_of_an_old_release_is_passed_over(self, loop, strictness):
        folder = loop.runs.folder_of(loop.run("old", habit="rerun_state_of_0_13"))
        given = {"load": folder, "ckpt_step": 3, "dist_ckpt_strictness": strictness}
        assert loop.is_exact(loop.run(f"old-{strictness}", **given), "plain", 4)

    @more_runs
    @pytest.mark.parametrize(("before", "now"), [(1, 2), (2, 1)])
    def test_rerun_state_does_not_stop_a_strict_load(self, loop, before, now):
        """On another number of ranks. The random state is left out, since releases drop it."""
        words = ["checkpoint.save_rng=False"] if loop.is_bridge else ["--no-save-rng"]
        folder = interrupted(loop, f"odd-on-{before}", *words, ranks=before)
        given = {"load": folder, "ranks": now, **ON}
        for strictness in ("raise_all", "assume_ok_unexpected"):
            label = loop.run(f"{strictness}-on-{now}", dist_ckpt_strictness=strictness, **given)
            assert len(loop.steps(label)[0]) == 2
        off = loop.run(f"off-on-{now}", disable=SHARDS, dist_ckpt_strictness="raise_all", **given)
        assert isinstance(loop.runs.result(off), str)

    @more_runs
    def test_a_save_that_lacks_its_rerun_state_loads_with_a_warning(self, loop, release):
        if at_least(release, "0.18.2"):
            pytest.skip("every save has the rerun state there")
        words = ["--ckpt-assume-constant-structure"]
        if loop.is_bridge:
            words = ["checkpoint.ckpt_assume_constant_structure=True"]
        folder = interrupted(loop, "constant", *words, disable="cached-plan-omits-new-key")
        assert loop.is_exact(loop.run("lacking", load=folder, **ON), "plain", 5)
        assert "lacks rerun_state_machine_state" in loop.runs.warnings("lacking")[0]
        loop.run("lacking-off", load=folder, disable=SHARDS, **ON)
        assert "rerun_state_machine_state" in loop.runs.result("lacking-off")
