"""What `check` can find, with the cause and the remedy of each kind."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...runtime.wording import some_of

_GO_BACK = "Resume from an earlier checkpoint that passes this check."
_WEIGHTS_ALONE = "go back to an earlier checkpoint, or load the weights alone (--no-load-optim)."
_REPAIR = "`megatron-ckpt-fix repair`"

_CAUSES_AND_REMEDIES = {
    "damaged": (
        "A save or a copy did not finish, or a file was changed afterwards.",
        "Copy or restore the checkpoint again, with its hidden files, unless the line above names "
        "another remedy. Or resume from an earlier checkpoint that passes this check.",
    ),
    "interrupted": (
        "The job was killed after the new checkpoint was complete. Nothing is lost.",
        f"Load it once with the fixes and write access, or make a whole copy with {_REPAIR}.",
    ),
    "map-unusable": (
        "A copy left the map out, or it was changed afterwards. No state is lost, and the "
        "checkpoint still resumes on the layout that saved it.",
        "Copy the map again. Or, for another layout, use `megatron-ckpt-fix convert`, which tries "
        "to infer it.",
    ),
    "manifest-mismatch": (
        "The file was changed after the save, or integrity.json is left from an older save.",
        "Restore the file. If the manifest is the old one, remove it, and load without "
        "verify_integrity.",
    ),
    "incomplete-tensor": (
        "The save was given only some shards of the tensor. A load leaves the rest uninitialised.",
        _GO_BACK,
    ),
    "optimizer-state-missing": (
        "Stock Megatron up to 0.19.2 reuses a cached save plan, and leaves out keys that are new.",
        f"The optimizer's state is lost: {_WEIGHTS_ALONE}",
    ),
    "leftover-common-state": (
        "An older release saved into this folder before. Stock Megatron prefers its common.pt, and "
        "resumes with the old iteration and scheduler.",
        f"Remove common.pt, import megatron_ckpt_fix in the job, or use {_REPAIR}.",
    ),
    "optimizer-classes": (
        "CPU offload keeps them in its parameter groups, and stock Megatron's weights-only load "
        "refuses them.",
        f"Import megatron_ckpt_fix in the job, or use {_REPAIR}.",
    ),
    "not-finite": ("The run had diverged or overflowed before the save.", _GO_BACK),
    "negative-second-moment": (
        "Adam stores squares there, so other data took their place. The next update gives NaN.",
        f"The optimizer's state is lost: {_WEIGHTS_ALONE}",
    ),
    "rank-state-leaked": (
        "Some forks, such as slime's and miles', save these as state that all ranks share. A load "
        "then fails with `Cannot merge two lists` or `Duplicate non-dict and non-list values`.",
        f"Import megatron_ckpt_fix in the job, or use {_REPAIR}.",
    ),
    "step-missing": (
        "Only rank 0's parameter groups are saved, and a group that is empty there counts no "
        "steps. On stock Megatron, the other stages resume that group from the wrong step.",
        f"Import megatron_ckpt_fix in the job, or use {_REPAIR}.",
    ),
    "step-lost": (
        "Only rank 0's parameter groups are saved, and that rank trained no parameters.",
        "A resume restarts the step at 0, so its next updates have the wrong bias correction. To "
        "avoid that, give the loaded optimizer the number of updates that were made.",
    ),
    "stages-differ": (
        "Only some pipeline stages have experts or are trained, and the common state describes "
        "rank 0's optimizer alone. Stock Megatron cannot load it on the layout that saved it.",
        "Import megatron_ckpt_fix in the job. No copy would suit every stage of a job without it.",
    ),
    "steps-disagree": (
        "An earlier resume reset or froze a counter, as stock Megatron does with CPU offload.",
        "Adam's bias correction has differed between parameters since. For the exact run, go back "
        "to before that resume, and import megatron_ckpt_fix.",
    ),
    "step-far-from-iteration": (
        "Stock Megatron multiplies the step of torch's Adam after a resume, and resets or freezes "
        "it with CPU offload. It is also normal after a weights-only load, or with several "
        "updates in each iteration.",
        "If you did not intend it, go back to before that resume, and import megatron_ckpt_fix.",
    ),
    "stale-weights": (
        "With overlap_param_gather, a save straight after the update stores the old values "
        "of the weights that other ranks have updated.",
        f"The master weights are whole: {_REPAIR} rebuilds the weights from them.",
    ),
    "shifted-optimizer-state": (
        "Megatron up to 0.19.2 cuts fully_reshardable state at wrong offsets when buckets are "
        "padded. Weights that were replaced by hand would look the same.",
        f"A part of the optimizer's state is lost, and the weights are whole: {_WEIGHTS_ALONE}",
    ),
    "masters-disagree": (
        "The weights were changed without the master weights, or the other way round, as happens "
        "when weights are loaded after the optimizer was built. Or the weights are one update old, "
        "and so alike that their master weights cannot be identified.",
        f"A resume overwrites these weights from the masters. To avoid that, {_WEIGHTS_ALONE}",
    ),
}


class Finding(NamedTuple):
    kind: str
    problem: str
    cause: str
    remedy: str
    keys: list[str]


@dataclass
class Report:
    path: str
    iteration: int | None = None
    bytes_read: int = 0
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # What is harmless, or was not tested.

    def add(self, kind: str, problem: object, keys: Iterable[str] = ()) -> None:
        names = sorted(set(keys))
        text = f"{problem}: {some_of(names)}" if names else str(problem)
        self.findings.append(Finding(kind, text, *_CAUSES_AND_REMEDIES[kind], names))

    def has(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.findings)
