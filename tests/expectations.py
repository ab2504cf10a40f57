"""What the tests expect of each fix and release. `make docs` writes its tables from this."""

from collections.abc import Sequence
from typing import NamedTuple

from megatron_ckpt_fix.fixes import FIXES
from tools.releases import PYTHON

# Read off each release's source, not computed by the code under test.
FIXED_UPSTREAM_SINCE = {
    "scalar-step-treated-as-shard": "0.21.0",
    "offload-step-reset": "0.21.0",
    "offload-device-step-frozen": "0.21.0",
    "offload-sub-optimizers-not-refreshed": "0.21.0",
    "offload-weights-only-undone": "0.21.0",
    "offload-keyerror-without-precision-aware": "0.21.0",
    "padding-overruns-bucket": "0.20.1",
    "mixed-dtype-index-mismatch": "0.20.1",
    "fp32-shard-requires-grad": "0.20.1",
    "padding-flag-given-to-te": "0.17.1",
    "placeholders-for-all-shards": "0.20.1",
}
FAULTY_SINCE = {
    "fully-reshardable-shifted-state": "0.15.3",
    "padding-only-shard": "0.15.3",
    "padding-overruns-bucket": "0.15.3",
    "uninitialised-padding": "0.15.3",
    "buckets-unmapped": "0.15.3",
    "buckets-bound-to-layout": "0.15.3",
    "shards-searched-one-by-one": "0.15.3",
    "default-format-unsupported": "0.16.1",
    "dtype-key-rename": "0.20.1",
    "layerwise-rejects-own-state": "0.16.1",
    "leftover-common-pt-wins": "0.19.2",
    "plan-cache-read-unchecked": "0.20.1",
}
# Faults of the training loops, whose witnesses are in tests/loops: from, and until, which wheel.
IN_LOOPS = {
    "bridge-rounds-offload-masters": ("999", "999"),  # No wheel of megatron-core holds Bridge.
    "rng-not-saved-per-dp-rank": ("0.17.1", "999"),
    "data-loader-advances-host-rng": ("0.17.1", "0.20.1"),
    "cyclic-sampler-drops-extra-batch": ("0.17.1", "999"),
    "cyclic-sampler-refuses-new-batch-size": ("0.17.1", "999"),
    "cyclic-loader-advances-host-rng": ("0.17.1", "0.20.1"),
    "workers-resume-with-first-seed": ("0.21.0", "999"),
    "batch-sampler-repeats-tail": ("999", "999"),
    "bridge-rng-bound-to-layout": ("999", "999"),
    "batch-sampler-hangs-at-new-batch-size": ("999", "999"),
    "ramp-up-rewinds-sampler": ("0.17.1", "0.21.0"),
    "finished-run-has-no-samples": ("0.17.1", "999"),
    "legacy-ckpt-step-ignored": ("0.17.1", "0.21.0"),
    "override-erases-group-rates": ("0.20.1", "999"),
    "resiliency-worker-hangs": ("999", "999"),  # Its witness is in test_faults.py.
    "local-checkpoint-read-unchecked": ("999", "999"),  # nvidia-resiliency-ext's too.
    "fsdp2-stale-state-dict": ("999", "999"),  # torch's: see tests/pytorch.
    "train-state-read-unchecked": ("0.20.1", "999"),
    "tracker-written-in-place": ("0.17.1", "999"),
    "tracker-misread": ("0.17.1", "999"),
    "failed-load-exits-zero": ("0.17.1", "999"),
    "wrong-load-path-starts-fresh": ("0.17.1", "999"),
    "ckpt-step-overruled": ("0.17.1", "999"),
    "untracked-resume-starts-over": ("0.17.1", "999"),
    "retention-removes-tracked": ("0.17.1", "999"),
    "requeue-fails-again": ("0.17.1", "999"),
    "rerun-save-has-moved-on": ("0.17.1", "999"),
    "rerun-drops-batches": ("0.17.1", "999"),
    "rerun-shards-misrequested": ("0.17.1", "999"),
    "rerun-state-misapplied": ("0.17.1", "999"),
    "absent-part-unexplained": ("0.17.1", "999"),
    "guard-settings": ("0.17.1", "999"),
    "guard-position": ("0.17.1", "999"),
    "guard-data": ("0.17.1", "999"),
    "guard-evaluation": ("0.17.1", "999"),
}
CORE_FIXES = [fix for fix in FIXES if fix.name not in IN_LOOPS]
# The releases of Megatron-Bridge that need a fix: from, and until, which one.
IN_BRIDGE = {
    "bridge-rounds-offload-masters": ("0.6.2", "0.8.0"),
    "data-loader-advances-host-rng": ("0", "0.8.0"),
    "cyclic-sampler-drops-extra-batch": ("0", "0.8.0"),
    "cyclic-sampler-refuses-new-batch-size": ("0", "999"),
    "cyclic-loader-advances-host-rng": ("0", "0.8.0"),
    "workers-resume-with-first-seed": ("0", "0.8.0"),
    "batch-sampler-repeats-tail": ("0", "0.6.2"),
    "bridge-rng-bound-to-layout": ("0", "0.8.0"),
    "batch-sampler-hangs-at-new-batch-size": ("0.6.2", "999"),
    "ramp-up-rewinds-sampler": ("0", "999"),
    "finished-run-has-no-samples": ("0", "999"),
    "rng-not-saved-per-dp-rank": ("0", "999"),
    "train-state-read-unchecked": ("0", "999"),
    "tracker-written-in-place": ("0", "999"),
    "tracker-misread": ("0", "999"),
    "failed-load-exits-zero": ("0", "999"),
    "wrong-load-path-starts-fresh": ("0", "999"),
    "save-overwrites-in-place": ("0", "999"),
    "ckpt-step-overruled": ("0", "999"),
    "untracked-resume-starts-over": ("0", "999"),
    "retention-removes-tracked": ("0", "999"),
    "ancestry-unrecorded": ("0", "999"),
    "requeue-fails-again": ("0", "999"),
    "buckets-bound-to-layout": ("0", "999"),
    "rerun-save-has-moved-on": ("0", "999"),
    "rerun-drops-batches": ("0", "999"),
    "rerun-shards-misrequested": ("0", "999"),
    "rerun-state-misapplied": ("0", "999"),
    "absent-part-unexplained": ("0", "999"),
    "guard-settings": ("0", "999"),
    "guard-position": ("0", "999"),
    "guard-data": ("0", "999"),
    "guard-evaluation": ("0", "999"),
}
IN_RESILIENCY = {
    "resiliency-worker-hangs": ("0.6.0", "999"),
    "local-checkpoint-read-unchecked": ("0.6.0", "999"),
    "shards-written-slowly": ("0.6.0", "999"),
}
IN_TORCH = {"fsdp2-stale-state-dict"}
# Where a fix still edits a release although less of the fault is left, or none of it.
# From which release of megatron-core on, and the word for it in the table of fixes.
NARROWER = {
    "cached-plan-omits-new-key": {"0.20.1": "async saves"},
    "async-save-shares-host-tensors": {"0": "async saves", "0.20.1": "no, but applied"},
    "resiliency-worker-hangs": {"0": "async saves"},
    "fully-reshardable-shifted-state": {"0.20.1": "old checkpoints"},
    "offload-classes-in-common-state": {"0.19.2": "old checkpoints"},
}
# Likewise for the loops: from which Megatron-LM on, and from which Megatron-Bridge.
NARROWER_IN_LM = {
    "rng-not-saved-per-dp-rank": {"0.20.1": "other formats"},
    # 0.20.1 has the faulty reader, but never calls it.
    "train-state-read-unchecked": {"0.20.1": "no, but applied", "0.21.0": "yes"},
}
NARROWER_IN_BRIDGE = {"rng-not-saved-per-dp-rank": {"0.8.0": "other formats"}}

# With only this fix switched off: the scenario that fails, how, and a word of the reason.
WITNESSES = {
    "native-adam-empty-template": (
        "native-step-zero-legacy",
        "crash",
        "AssertionError in state_dict",
    ),
    "scalar-step-treated-as-shard": ("native-fully-tp2", "crash", "'step'"),
    "shared-step-tensor": ("native", "silent drift from step 5", "steps"),
    "step-left-in-param-groups": ("native", "silent drift from step 5", "group settings"),
    "process-group-in-content-metadata": ("shared-metadata", "crash", "cannot pickle"),
    "offload-classes-in-common-state": ("offload-fully", "crash", "Weights only load failed"),
    "offload-step-reset": ("offload", "silent drift from step 5", "steps"),
    "offload-device-step-frozen": ("offload-zero", "silent drift from step 5", "steps"),
    "offload-sub-optimizers-not-refreshed": ("offload-gathered", "silent drift", "master weights"),
    "offload-weights-only-undone": ("offload-plain-weights", "silent drift from step 1", "weights"),
    "offload-keyerror-without-precision-aware": ("offload-plain-gathered", "crash", "KeyError"),
    "fully-reshardable-shifted-state": ("buckets-fully", "silent drift from step 5", "moments"),
    "padding-only-shard": ("small-buckets-dp3", "crash", "empty bucket"),
    "padding-overruns-bucket": ("tied-pp2", "crash", "Failed to validate global plan"),
    "mixed-dtype-index-mismatch": ("fp32-params", "crash", "save: AssertionError"),
    "fp32-shard-requires-grad": ("fp32-params", "crash", "leaf Variable"),
    "default-format-unsupported": ("native-default-format", "crash", "flattened_range"),
    "padding-flag-given-to-te": ("precise", "crash", "'bool' object has no attribute"),
    "int16-remainders-become-fp32": ("precise-fully", "crash", "set_scaled_state"),
    "cached-plan-omits-new-key": ("cached-plan", "crash", "resume: "),
    "template-without-is-loading": ("unflagged", "silent drift from step 5", "moments"),
    "param-groups-collide": ("decoupled-lr", "crash", "parameter group"),
    "lr-change-on-resume": ("new-lr", "silent drift from step 5", "learning rate"),
    "scheduler-adds-steps": ("rollback", "silent drift from step 5", "learning rate"),
    "scheduler-stale-weight-decay": ("other-decay", "silent drift from step 5", "weights"),
    "save-at-step-zero": ("native-step-zero-legacy", "crash", "exp_avg"),
    "sgd-has-no-state-initialiser": ("sgd", "crash", "'NoneType' object is not callable"),
    "stale-weights-with-overlapped-gather": ("overlap-dp2", "silent drift from step 5", "weights"),
    "offload-tied-copy-replaced": ("offload-half-tied-pp2-dp2", "silent drift", "weights"),
    "step-taken-from-rank-0": ("native-late-experts", "silent drift from step 5", "steps"),
    "chain-shaped-like-rank-0": ("expert-size-changes", "crash", "resume: "),
    "empty-group-breaks-merge": (
        "frozen-first-stage-undistributed",
        "crash",
        "Cannot merge two lists",
    ),
    "stub-optimizer-has-no-state": ("only-experts", "crash", "'NoneType' object has no attribute"),
}
MENDED_TOO_BY = {"offload-classes-in-common-state": ["checkpoint-read-unchecked"]}
# `--sample` runs these with the fixes, so it sees most fixes above repair their faults.
SAMPLED_SCENARIOS = {"control", *(scenario for scenario, *_ in WITNESSES.values())}
SAMPLED_SCENARIOS -= {"native-late-experts", "expert-size-changes"}  # These start many ranks.
# Stock loses a step in these only with an Adam that does not count in empty groups.
NEED_AN_OLDER_ADAM = ("late-experts", "frozen-first-stage")

# What each scenario does on stock, with one letter for each release from the oldest on.
_OUTCOMES = {"e": "exact", "d": "drift", "c": "crash", "-": "untested"}
_ON_STOCK = {
    "control": "eeeeeeeee",
    "native": "ccccccccc",
    "native-stepped": "cccdddddd",
    "native-unflagged": "ccccccccc",
    "native-dp2": "ccccccccc",
    "native-fully-tp2": "ccccccccc",
    "native-gathered-dp2-stepped": "ccccccccd",
    "native-legacy": "ccccccccd",
    "native-offload": "ccccccccc",
    "native-offload-half-fully": "ccccccccc",
    "shared-metadata": "ccccccccc",
    "offload": "dccddddde",
    "offload-fully": "dcccccdde",
    "offload-gathered": "dddddddde",
    "offload-half-tp2": "dccddddde",
    "offload-half-fully-dp2": "dcccccdde",
    "offload-half-gathered-stepped": "dddddddde",
    "offload-half-legacy": "ccccccccc",
    "offload-zero": "dcdddddde",
    "offload-plain-gathered": "cccccccc-",
    "offload-plain-weights": "dddddddd-",
    "offload-half-tied-pp2-dp2": "ddcccccdd",
    "buckets-fully": "eedddddee",
    "small-buckets-dp3": "eeccccccc",
    "tied-pp2": "decccccee",
    "overlap-dp2": "ddddddddd",
    "fp32-params": "cccccccee",
    "native-fp32-params-undistributed": "cccccccee",
    "native-default-format": "ccccccccc",
    "precise": "eecceeeee",
    "precise-fully": "eeccccccc",
    "cached-plan": "cccccccee",
    "unflagged": "ddddddddd",
    "native-step-zero-legacy": "ccccccccc",
    "native-step-zero-undistributed": "ccccccccc",
    "sgd": "ccccccccc",
    "decoupled-lr": "eeeccceee",
    "new-lr": "ddddddccc",
    "other-decay": "ddddddddd",
    "rollback": "ddddddddd",
    "late-experts": "ceeeeeeee",
    "native-late-experts": "ccccccccc",
    "expert-size-changes": "ccccccccc",
    "only-experts": "ccccccccc",
    "frozen-first-stage": "ceeeeeeee",
    "frozen-first-stage-undistributed": "ccccccccc",
}


class Remark(NamedTuple):
    """Stands in the docs where no warning or cause is expected."""

    text: str


class Caught(NamedTuple):
    """With one fix off: a part of the guard's warning, and the cause that `parity` names."""

    guard: str | Remark
    parity: str | Remark

    def check(self, warnings: Sequence[str], cause: str | None = None) -> None:
        guard, parity = ("" if isinstance(cell, Remark) else cell for cell in self)
        warning = "".join(line for line in warnings if "is not exact" in line)
        assert guard in warning and bool(guard) == bool(warning), warnings
        assert cause in (None, parity), cause


NOT_RUN = Remark("not run")
_OTHER_SAMPLES = Caught("the next samples are not those", NOT_RUN)
CAUGHT = {
    "shared-step-tensor": Caught("share one step tensor", "update"),
    "step-left-in-param-groups": Caught("group settings: step is", "lost-state"),
    "step-taken-from-rank-0": Caught("steps: step is", "lost-state"),
    "offload-step-reset": Caught("steps: step is", "lost-state"),
    "offload-device-step-frozen": Caught("steps: step is", "lost-state"),
    "offload-sub-optimizers-not-refreshed": Caught("master weights differ", "lost-state"),
    "offload-weights-only-undone": Caught("master weights are not the loaded ones", "lost-state"),
    "offload-tied-copy-replaced": Caught("weights differed between ranks", "lost-state"),
    "bridge-rounds-offload-masters": Caught("master weights differ", "lost-state"),
    "fully-reshardable-shifted-state": Caught("first moments differ", "lost-state"),
    "template-without-is-loading": Caught("first moments differ", "lost-state"),
    "stale-weights-with-overlapped-gather": Caught("weights differed between ranks", "lost-state"),
    "param-groups-collide": Caught("learning rate: lr is", "lost-state"),
    "lr-change-on-resume": Caught("not the configured", "lost-state"),
    "override-erases-group-rates": Caught("learning rate: max_lr is", "lost-state"),
    "scheduler-adds-steps": Caught("scheduler: num_steps is", "lost-state"),
    "scheduler-stale-weight-decay": Caught("group settings: weight_decay is", "lost-state"),
    "rng-not-saved-per-dp-rank": Caught("RNG differs", "lost-state"),
    "data-loader-advances-host-rng": Caught(
        "RNG differs (torch", Remark("no: no step of the example draws from that generator")
    ),
    "legacy-ckpt-step-ignored": Caught("weights differ", "lost-state"),
    "saved-group-lacks-key": Caught(NOT_RUN, NOT_RUN),
    "absent-state-unexplained": Caught(NOT_RUN, NOT_RUN),
    "absent-part-unexplained": Caught(NOT_RUN, NOT_RUN),
    "rerun-save-has-moved-on": Caught("saved in the middle of a step", NOT_RUN),
    "rerun-drops-batches": Caught(NOT_RUN, NOT_RUN),
    "rerun-state-misapplied": Caught(NOT_RUN, NOT_RUN),
    "cyclic-sampler-drops-extra-batch": _OTHER_SAMPLES,
    "cyclic-loader-advances-host-rng": Caught(
        Remark("no: the loader draws after the guard has read that generator"), NOT_RUN
    ),
    "workers-resume-with-first-seed": _OTHER_SAMPLES,
    "batch-sampler-repeats-tail": _OTHER_SAMPLES,
    "ramp-up-rewinds-sampler": _OTHER_SAMPLES,
    "ckpt-step-overruled": Caught(Remark("no: the newer checkpoint resumes exactly"), NOT_RUN),
    "legacy-files-read-unchecked": Caught("weights differ", "lost-state"),
    "local-checkpoint-read-unchecked": Caught("master weights differ", NOT_RUN),
    "train-state-read-unchecked": Caught("position: iteration is", NOT_RUN),
    "checkpoint-read-unchecked": Caught("weights differ", NOT_RUN),
    "foreign-shard-unnoticed": Caught("weights differ", NOT_RUN),
    "leftover-common-pt-wins": Caught("scheduler: num_steps is", NOT_RUN),
    "save-overwrites-in-place": Caught(
        Remark("as for a foreign shard, unless the record is overwritten too; not run"), NOT_RUN
    ),
    "async-save-shares-host-tensors": Caught(
        Remark("not run: the load's CRC check refuses such a checkpoint first"), NOT_RUN
    ),
    "wrong-load-path-starts-fresh": Caught(
        Remark("no: without a load it logs no line"), Remark("it says that neither run resumed")
    ),
    "cached-plan-omits-new-key": Caught(Remark("no need: the load fails"), NOT_RUN),
    "mixed-dtype-index-mismatch": Caught(
        Remark("not run: every scenario crashes instead"), NOT_RUN
    ),
    "offload-keyerror-without-precision-aware": Caught(
        Remark("not run: every scenario crashes instead"), NOT_RUN
    ),
    "fsdp2-stale-state-dict": Caught(
        Remark("no: it is a fault of saves that the guard does not see; `stale_keys` names it"),
        NOT_RUN,
    ),
    "plan-cache-read-unchecked": Caught(Remark("no: it changes no state"), Remark("no")),
}


def at_least(release: str, other: str) -> bool:
    return [*map(int, release.split("."))] >= [*map(int, other.split("."))]


def is_shipped(fix: str, release: str) -> bool:
    """Whether that wheel of megatron-core has the code that the fix is about."""
    return fix not in IN_LOOPS or (IN_LOOPS[fix][0] != "999" and at_least(release, "0.17.1"))


def has_fault(fix: str, release: str) -> bool:
    """Whether the fix edits that wheel of megatron-core."""
    in_core = FAULTY_SINCE.get(fix, "0"), FIXED_UPSTREAM_SINCE.get(fix, "999")
    return _is_between(release, *IN_LOOPS.get(fix, in_core))


def bridge_has_fault(fix: str, version: str) -> bool:
    return fix in IN_BRIDGE and _is_between(version, *IN_BRIDGE[fix])


def resiliency_has_fault(fix: str, version: str) -> bool:
    return fix in IN_RESILIENCY and _is_between(version, *IN_RESILIENCY[fix])


def outcome_on_stock(scenario: str, release: str) -> str:
    return _OUTCOMES[dict(zip(PYTHON, _ON_STOCK[scenario], strict=True))[release]]


def expected_outcome(scenario: str, release: str) -> str:
    """With the fixes, every scenario that stock can train at all is exact."""
    return "untested" if outcome_on_stock(scenario, release) == "untested" else "exact"


def _is_between(version: str, since: str, until: str) -> bool:
    return at_least(version, since) and not at_least(version, until)
