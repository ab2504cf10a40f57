"""Resumes that restore the state and may still be another run. Both loops take the same ones."""

import re
import shutil

import numpy
import pytest
from resumes import EXACT, FIXED, verified_in

IN_MEGATRON_LM = {
    "epsilon": "--norm-epsilon 0.01",
    "harmless": "--log-interval 2 --save-interval 2 --manual-gc",
    "beta": "--adam-beta2 0.5",
    "no-optimizer": "--no-load-optim",
    "style": "--lr-decay-style linear --use-checkpoint-opt-param-scheduler",
    "override": "--lr-decay-style linear --lr 5e-3 --override-opt-param-scheduler",
    "no-training": "--skip-train --eval-iters 0",
    "at-the-end": "--train-iters 3 --use-checkpoint-opt-param-scheduler",
    "cyclic": "--dataloader-type cyclic",
    "unsharded": "--no-data-sharding",
    "reshardable": "--dist-ckpt-optim-fully-reshardable",
    "tp2": "--tensor-model-parallel-size 2",
}
IN_BRIDGE = {
    "epsilon": "model.layernorm_epsilon=0.01",
    "harmless": "logger.log_interval=2 train.manual_gc=True",
    "beta": "optimizer.adam_beta2=0.5",
    "no-optimizer": "checkpoint.load_optim=False",
    "style": "scheduler.lr_decay_style='linear' scheduler.use_checkpoint_opt_param_scheduler=True",
    "override": "scheduler.lr_decay_style='linear' optimizer.lr=5e-3 "
    "scheduler.override_opt_param_scheduler=True",
    "no-training": "train.skip_train=True",
    "at-the-end": "train.train_iters=3 scheduler.use_checkpoint_opt_param_scheduler=True",
    "cyclic": "dataset.dataloader_type='cyclic'",
    "unsharded": "dataset.data_sharding=False",
    "reshardable": "checkpoint.dist_ckpt_optim_fully_reshardable=True",
    "tp2": "model.tensor_model_parallel_size=2",
    "seed": "dataset.random_seed=1",
}
ANOTHER_RUN = pytest.mark.full("it needs runs of its own")


def add_runs(runs, options):
    """They resume the run `plain`, or one that is added here."""
    words = {name: text.split() for name, text in options.items()}
    for name in ("epsilon", "harmless", "beta", "style", "override", "no-training", "at-the-end"):
        runs.resume(f"with-{name}", "plain", FIXED, *words[name])
    if "seed" in words:  # Bridge's example reads a GPTDataset as it is.
        runs.resume("with-seed", "plain", FIXED, *words["seed"])
    runs.resume("beta-afresh", "plain", FIXED, *words["beta"], *words["no-optimizer"])
    runs.resume("old-beta-afresh", "plain", FIXED, *words["no-optimizer"])
    runs.resume("beta-set", "plain", FIXED, *words["beta"], habit="new_beta_after_the_load")
    runs.resume("position-off", "plain", "guard-position")
    for name, more in (("sharded", []), ("unsharded", words["unsharded"])):
        runs.save(name, FIXED, *words["cyclic"], *more, *words["reshardable"], ranks=2)
        runs.resume(f"{name}-fixed", name, FIXED)
        runs.resume(f"{name}-fewer", name, FIXED, ranks=1)
    runs.save("sharded-off", "guard", *words["cyclic"], *words["reshardable"], ranks=2)
    runs.save("tp1", FIXED, *words["reshardable"])
    runs.resume("tp2", "tp1", FIXED, *words["tp2"], ranks=2)
    runs.tp2 = words["tp2"]


def said_of(kind, runs, label):
    """The warnings of one kind. Another layout has some of its own."""
    return [warning for warning in runs.warnings(label) if f"[{kind}]" in warning]


def verified(runs, label):
    return set().union(*map(verified_in, runs.ranks(label)[0]["notes"]))


class SameRun:
    """Tests of those runs. A subclass gives the fixture `same`."""

    def test_a_changed_setting_is_named_with_both_values(self, same):
        warning = same.alarm("with-epsilon", "settings")
        assert re.search(r"iteration 3: settings: \S*epsilon is 0.01, was 1e-05\. ", warning)
        assert "loss" in same.verdict("with-epsilon")

    def test_other_samples_are_noticed_with_their_cause(self, same):
        warning = same.alarm("with-seed", "data")
        assert "the next samples are not those" in warning and "seed is 1, was 1234" in warning
        assert same.parity("with-seed") == "data"

    def test_an_overruled_option_is_named(self, same):
        (warning,) = same.warnings("with-beta")
        assert "the checkpoint's beta2 0.999, not the configured 0.5" in warning
        assert same.verdict("with-beta") == EXACT and "settings" in verified(same, "with-beta")

    @pytest.mark.parametrize("label", ["with-no-training", "with-at-the-end"])
    @pytest.mark.sample(label=["with-no-training"])
    def test_a_job_that_does_not_train_gets_a_verdict(self, same, label):
        assert same.ranks(label)[0]["steps"] == [] and " verified: " in same.note(label)
        assert "not verified" not in same.note(label)

    @ANOTHER_RUN
    def test_both_ways_to_a_new_beta_work(self, same):
        new, old = (same.ranks(label)[0]["steps"] for label in ("beta-afresh", "old-beta-afresh"))
        assert new[-1]["weights"] != old[-1]["weights"] and not same.warnings("beta-afresh")
        assert "weights" in same.verdict("beta-set") and not said_of("settings", same, "beta-set")

    @ANOTHER_RUN
    def test_the_scheduler_overrules_only_without_the_override(self, same):
        (warning,) = same.warnings("with-style")
        assert "lr_decay_style cosine, not the configured linear" in warning
        assert same.verdict("with-style") == EXACT
        assert "New in this job" in same.note("with-override")
        assert "learning rate" in same.verdict("with-override")

    @ANOTHER_RUN
    def test_harmless_changes_are_no_alarm(self, same):
        assert {"data", "settings"} <= verified_in(same.note("with-harmless"))

    @ANOTHER_RUN
    def test_the_position_is_compared_only_with_its_fix(self, same):
        compared = verified_in(same.note("position-off"))
        assert compared & {"position", "data", "settings"} == {"settings"}
        assert same.parity("position-off") == ""

    @ANOTHER_RUN
    def test_a_cyclic_loader_is_not_moved(self, same):
        for ours, stock in zip(same.ranks("sharded"), same.ranks("sharded-off"), strict=True):
            assert ours["steps"] == stock["steps"]
        assert not said_of("data", same, "sharded-fixed")

    @ANOTHER_RUN
    def test_fewer_ranks_read_other_samples_only_from_a_sharded_loader(self, same):
        (warning,) = said_of("data", same, "sharded-fewer")
        assert "the data-parallel size is 1, was 2" in warning
        assert {"data", "settings"} <= verified(same, "unsharded-fewer")

    @ANOTHER_RUN
    def test_another_padding_is_named_with_the_option_that_keeps_it(self, same):
        (warning,) = said_of("settings", same, "tp2")
        assert "padded to 256 tokens, was 128" in warning and "settings:" not in warning
        advice = re.search(r"set (\S+[ =]64)", warning)[1].split()
        same.resume("tp2-kept", "tp1", FIXED, *same.tp2, *advice, ranks=2)
        assert {"data", "settings"} <= verified(same, "tp2-kept")


def add_runs_on_text(runs):
    """Megatron-LM on `GPTDataset`s. The run needs 24 of the corpus's 31 samples."""
    names = "corpus", "copy", "other"
    corpus, copy, other = (str(runs.folder / name / "text") for name in names)
    _write_corpus(runs.folder / "corpus", seed=0)
    _write_corpus(runs.folder / "other", seed=1)
    shutil.copytree(runs.folder / "corpus", runs.folder / "copy")
    longer = "--train-iters", "20", "--use-checkpoint-opt-param-scheduler"
    runs.save("text", FIXED, "--data-path", corpus, "--split", "100,0,0")
    runs.resume("with-seed", "text", FIXED, "--seed", "1")
    runs.resume("text-moved", "text", FIXED, "--data-path", copy)
    runs.resume("text-other", "text", FIXED, "--data-path", other)
    runs.resume("text-split", "text", FIXED, "--split", "80,20,0")
    runs.resume("text-longer", "text", FIXED, *longer)
    runs.save("blend", FIXED, "--data-path", "1", corpus, "1", other, "--split", "100,0,0")
    runs.resume("blend-fixed", "blend", FIXED)
    runs.resume("blend-weights", "blend", FIXED, "--data-path", "3", corpus, "1", other)


def _write_corpus(folder, seed):
    """An `IndexedDataset` of 25 documents, written without importing Megatron."""
    count, length = 25, 20
    tokens = numpy.random.default_rng(seed).integers(1, 120, count * length, dtype=numpy.uint16)
    arrays = [
        numpy.array([1], numpy.uint64),  # The version.
        numpy.array([8], numpy.uint8),  # The code of uint16.
        numpy.array([count, count + 1], numpy.uint64),
        numpy.full(count, length, numpy.int32),
        numpy.arange(count, dtype=numpy.int64) * length * tokens.itemsize,
        numpy.arange(count + 1, dtype=numpy.int64),
    ]
    folder.mkdir()
    (folder / "text.bin").write_bytes(tokens.tobytes())
    (folder / "text.idx").write_bytes(b"MMIDIDX\0\0" + b"".join(map(bytes, arrays)))


class OnText:
    @ANOTHER_RUN
    @pytest.mark.parametrize("label", ["text-moved", "blend-fixed"])
    def test_the_same_samples_are_verified_at_any_path(self, same, label):
        same.check_verified(label)

    @ANOTHER_RUN
    @pytest.mark.parametrize(
        ("label", "cause"),
        [
            ("text-other", "data_path has changed"),
            ("text-split", 'split is "80,20,0", was "100,0,0"'),
            ("text-longer", "train_iters is 20, was 6"),
            ("blend-weights", "data_path has changed"),
        ],
    )
    def test_each_cause_of_other_samples_is_named(self, same, label, cause):
        assert cause in same.alarm(label, "data")
        straight = same.ranks(label.partition("-")[0])[0]["losses"]
        assert same.ranks(label)[0]["losses"][:3] != straight[3:]
