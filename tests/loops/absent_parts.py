"""Resumes from checkpoints that were saved without one of their parts."""

import importlib.metadata
import re

import pytest
from bad_checkpoints import AT_STEP_3
from expectations import at_least
from resumes import EXACT, FIXED

OFF = "absent-part-unexplained"
LEGACY = "--ckpt-format", "torch"
RARE = pytest.mark.full("each case needs runs of its own")


def resumed(loop, *saved_with, habit=None, loaded_with=(), spoil=None, ranks=1):
    """The labels of two resumes, without the fix and with it."""
    label = re.sub(r"\W+", "-", f"absent {saved_with} {habit}")
    loop.save(label, FIXED, *saved_with, habit=habit, ranks=ranks)
    loop.save(f"{label}-whole", FIXED, *saved_with, ranks=ranks)
    labels = [re.sub(r"\W+", "-", f"{label} {loaded_with} {spoil} {end}") for end in ("off", "on")]
    for each, disable in zip(labels, (OFF, FIXED), strict=True):
        if spoil:
            loop.resume_latest(each, f"{label}-whole", label, disable, AT_STEP_3 | spoil)
        else:
            loop.resume(each, label, disable, *loaded_with, habit=None)
    return labels


def check_refused(loop, labels, stocks, *words):
    before, now = map(loop.result, labels)
    assert before.startswith(stocks), before
    assert now.startswith("CheckpointFixError") and all(each in now for each in words), now


def check_warned(loop, labels, words):
    before, now = (" ".join(loop.warnings(label)) for label in labels)
    assert words not in before and words in now, now
    assert loop.verdict(labels[1]) != EXACT
    assert loop.ranks(labels[0])[0]["steps"] == loop.ranks(labels[1])[0]["steps"]


class _InBoth:
    """A subclass gives the fixture `loop`, and the spelling of the options."""

    @RARE
    def test_a_random_state_that_was_not_saved_gets_a_warning(self, loop):
        check_warned(loop, resumed(loop, self.no_save_rng), "saved without its random state")

    @RARE
    def test_an_absent_schedule_is_named(self, loop):
        labels = resumed(loop, habit="saving_without opt_param_scheduler")
        check_refused(loop, labels, "KeyError", "learning-rate schedule", self.no_load_optim)

    @RARE
    def test_absent_streams_of_the_tracker_are_named(self, loop):
        habit = "saving_without rng_state/data/0/rng_tracker_states"
        check_refused(
            loop, resumed(loop, habit=habit), "SystemExit", "rng_tracker_states", self.no_load_rng
        )

    @RARE
    def test_the_optimizers_own_state_tells_its_format(self, loop):
        labels = resumed(loop, habit="saving_no_format")
        assert "lacks" in loop.result(labels[0]) and loop.verdict(labels[1]) == EXACT

    @RARE
    def test_raise_all_names_the_option_that_leaves_out_a_part(self, loop):
        _, label = resumed(loop, loaded_with=(self.no_load_optim, self.strictly("all")))
        assert "use raise_unexpected" in loop.result(label)
        advised = self.no_load_optim, self.strictly("unexpected")
        assert loop.ranks(resumed(loop, loaded_with=advised)[1])[0]["steps"]


class InMegatronLM(_InBoth):
    no_save_rng = "--no-save-rng"
    no_load_optim, no_load_rng = "--no-load-optim", "--no-load-rng"
    strictly = "--dist-ckpt-strictness=raise_{}".format

    def test_a_part_that_was_not_saved_is_named(self, loop):
        labels = resumed(loop, "--no-save-optim")
        check_refused(loop, labels, "KeyError", "lacks the optimizer's state", "--no-load-optim")

    @RARE
    @pytest.mark.parametrize(
        ("options", "without", "stocks", "words"),
        [
            (["--no-save-optim"], "", "KeyError", "--no-load-optim"),
            (["--no-save-rng"], "", "SystemExit", "--no-load-rng"),
            ([], "model", "KeyError", "lacks the weights"),
        ],
    )
    def test_the_legacy_format(self, loop, options, without, stocks, words):
        labels = resumed(loop, *LEGACY, *options, habit=f"saving_without {without}")
        check_refused(loop, labels, stocks, words)

    @RARE
    def test_a_weight_that_the_legacy_format_lacks_gets_a_warning(self, loop):
        habit = "saving_without model/decoder.final_layernorm.bias"
        labels = resumed(loop, *LEGACY, habit=habit)
        check_warned(loop, labels, "lacks decoder.final_layernorm.bias, so the initial")

    @RARE
    def test_an_absent_iteration_or_argument_is_named(self, loop):
        converted = {"iter_*/train_state.pt": None, "iter_*/run_config.yaml": None}
        labels = resumed(loop, habit="saving_without iteration", spoil=converted)
        check_refused(loop, labels, "SystemExit", "lacks its iteration", "--finetune")
        labels = resumed(loop, habit="saving_without args/hidden_size", spoil=converted)
        check_refused(loop, labels, "AttributeError", "'hidden_size'", "--finetune")

    @RARE
    def test_streams_for_fewer_ranks_are_refused_on_every_rank(self, loop):
        habit = "saving_without rng_state/1"
        labels = resumed(loop, *LEGACY, "--data-parallel-random-init", habit=habit, ranks=2)
        check_refused(loop, labels, "IndexError", "1 of the 2 data-parallel ranks", "--no-load-rng")


class InBridge(_InBoth):
    no_save_rng = "checkpoint.save_rng=False"
    no_load_optim, no_load_rng = "checkpoint.load_optim=False", "checkpoint.load_rng=False"
    strictly = "checkpoint.dist_ckpt_strictness='raise_{}'".format

    def test_an_optimizer_that_was_not_saved_is_named(self, loop):
        labels = resumed(loop, "checkpoint.save_optim=False")
        if at_least(importlib.metadata.version("megatron-bridge"), "0.8.0"):
            check_warned(loop, labels, "saved without its optimizer")
        else:
            check_refused(loop, labels, "KeyError", "the optimizer's state", self.no_load_optim)

    def test_an_absent_run_config_is_named(self, loop):
        # With an ancestry record, the check of the tracked checkpoint would notice it first.
        unrecorded = {"iter_*/ckpt_ancestry.json": None}
        labels = resumed(loop, spoil={"iter_*/run_config.yaml": None} | unrecorded)
        check_refused(loop, labels, "RuntimeError", "Copy run_config.yaml")
        labels = resumed(loop, spoil={"iter_*/run_config.yaml": "checkpoint: {}"})
        check_refused(loop, labels, "KeyError", "run_config.yaml", "lacks 'model'")

    def test_an_absent_train_state_gets_a_warning(self, loop):
        labels = resumed(loop, spoil={"iter_*/train_state.pt": None})
        check_warned(loop, labels, "goes on with the first samples again")

    def test_a_train_state_of_a_later_release_loads(self, loop):
        labels = resumed(loop, habit="saving_no_flags")
        is_optional = at_least(importlib.metadata.version("megatron-bridge"), "0.8.0")
        assert ("do_train" in str(loop.verdict(labels[0]))) != is_optional
        assert loop.verdict(labels[1]) == EXACT

    def test_a_data_loaders_state_that_was_not_saved_gets_a_warning(self, loop):
        if not at_least(importlib.metadata.version("megatron-bridge"), "0.6.2"):
            pytest.skip("this release loads no data loader's state")
        loop.save("no-loader-off", OFF, habit="restoring_a_loader")
        loop.save("no-loader", FIXED, habit="restoring_a_loader")
        assert loop.warnings("no-loader-off") == []
        assert "no state of the data loader for iteration 3" in loop.warnings("no-loader")[0]

    def test_streams_for_fewer_ranks_are_refused_on_every_rank(self, loop):
        if at_least(importlib.metadata.version("megatron-bridge"), "0.8.0"):
            pytest.skip("this release takes the setting from the checkpoint")
        labels = resumed(loop, loaded_with=["rng.data_parallel_random_init=True"], ranks=2)
        check_refused(loop, labels, "IndexError", "1 of the 2 data-parallel", self.no_load_rng)
