"""Resumes of the real loops on a dataset of ten samples, which no batch size divides."""

import pytest
from expectations import CAUGHT, at_least
from resumes import EXACT, FIXED

EXTRA, DRAW = "cyclic-sampler-drops-extra-batch", "cyclic-loader-advances-host-rng"
SEED, TAIL = "workers-resume-with-first-seed", "batch-sampler-repeats-tail"
SIZE, RAMP = "cyclic-sampler-refuses-new-batch-size", "ramp-up-rewinds-sampler"
SPENT = "finished-run-has-no-samples"

IN_MEGATRON_LM = {
    "cyclic": "--dataloader-type cyclic",
    "unsharded": "--no-data-sharding",
    "six": "--global-batch-size 6",
    "eight": "--global-batch-size 8",
    "micro": "--micro-batch-size 8",
    "schedule": "--use-checkpoint-opt-param-scheduler",
    "workers": "--num-workers 1 --no-persistent-workers",
}
IN_BRIDGE = {
    "cyclic": "dataset.dataloader_type='cyclic'",
    "batch": "dataset.dataloader_type='batch'",
    "unsharded": "dataset.data_sharding=False",
    "six": "train.global_batch_size=6",
    "eight": "train.global_batch_size=8",
    "micro": "train.micro_batch_size=8",
    "schedule": "scheduler.use_checkpoint_opt_param_scheduler=True",
    "workers": "dataset.num_workers=1",
    "ramp": "train.rampup_batch_size=[2,2,4]",
}
ANOTHER_RUN = pytest.mark.full("tests/fixes/exact/test_samplers.py stands in")


class Samplers:
    """A subclass gives the fixtures `loop`, its runs, and `is_faulty`, and sets `OPTIONS`."""

    def words(self, names):
        if not set(names.split()) <= self.OPTIONS.keys():
            pytest.skip("only Bridge has this loader")
        return [word for name in names.split() for word in self.OPTIONS[name].split()]

    def resumed(self, loop, fix, names, ranks=1, habit="ten_samples"):
        """Checks the resume with all fixes, and gives the label of the one without `fix`."""
        loop.save(fix, FIXED, *self.words(names), ranks=ranks, habit=habit)
        loop.resume(f"{fix}-on", fix, FIXED)
        loop.resume(f"{fix}-off", fix, fix)
        loop.check_verified(f"{fix}-on")
        return f"{fix}-off"

    def check_other_samples(self, loop, label, expected):
        assert (loop.verdict(label) != EXACT) == expected
        if expected:
            assert "loss" in loop.verdict(label)
            assert CAUGHT[label.removesuffix("-off")].guard in "".join(loop.warnings(label))

    @ANOTHER_RUN
    def test_a_cyclic_loader_resumes_at_an_epochs_end(self, loop, is_faulty):
        off = self.resumed(loop, EXTRA, "cyclic unsharded six", ranks=3)
        self.check_other_samples(loop, off, is_faulty(EXTRA))

    @ANOTHER_RUN
    def test_a_cyclic_loader_draws_as_in_an_unbroken_run(self, loop, is_faulty):
        off = self.resumed(loop, DRAW, "cyclic")
        assert loop.verdict(off) == ({"random streams"} if is_faulty(DRAW) else EXACT)
        CAUGHT[DRAW].check(loop.warnings(off))

    @ANOTHER_RUN
    def test_a_seeded_dataset_is_augmented_as_in_an_unbroken_run(self, loop, is_faulty):
        if "batch" not in self.OPTIONS and not is_faulty(SEED):
            pytest.skip("its workers are always persistent")
        off = self.resumed(loop, SEED, "cyclic eight workers", habit="ten_augmented_samples")
        self.check_other_samples(loop, off, is_faulty(SEED))

    @ANOTHER_RUN
    def test_the_batch_loader_resumes_in_a_later_epoch(self, loop, is_faulty):
        self.check_other_samples(loop, self.resumed(loop, TAIL, "batch"), is_faulty(TAIL))

    @ANOTHER_RUN
    def test_a_ramp_up_does_not_rewind_the_batch_loader(self, loop, release):
        off = self.resumed(loop, RAMP, "batch ramp")
        self.check_other_samples(loop, off, not at_least(release, "0.18.2"))

    @ANOTHER_RUN
    def test_a_cyclic_loader_goes_on_with_another_batch_size(self, loop):
        loop.save(SIZE, FIXED, *self.words("cyclic unsharded"), habit="ten_samples")
        for label, disable in (("larger", FIXED), ("larger-off", SIZE)):
            loop.resume(label, SIZE, disable, *self.words("eight micro schedule"))
        assert loop.result("larger-off").startswith("AssertionError in __iter__")
        assert len(loop.ranks("larger")[0]["steps"]) == 3
        # An epoch now has eight samples in place of ten, so the count leads to another place.
        assert "the next samples are not those" in "".join(loop.warnings("larger"))

    @ANOTHER_RUN
    def test_the_batch_loader_goes_on_with_another_batch_size(self, loop):
        """Without the fix it hangs."""
        loop.save("smaller-batch", FIXED, *self.words("batch"), habit="ten_samples")
        loop.resume("larger-batch", "smaller-batch", FIXED, *self.words("eight schedule"))
        assert len(loop.ranks("larger-batch")[0]["steps"]) == 3

    @ANOTHER_RUN
    def test_a_run_that_has_read_all_its_samples_loads(self, loop):
        loop.save(SPENT, FIXED, habit="no_spare_samples")
        loop.resume_latest("finished", SPENT, SPENT, FIXED)
        loop.resume_latest("finished-off", SPENT, SPENT, SPENT)
        assert "no samples left to consume: 24, 24" in loop.result("finished-off")
        assert loop.ranks("finished")[0]["steps"] == [] and " verified: " in loop.note("finished")
