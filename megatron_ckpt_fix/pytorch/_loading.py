"""`load`: checks everything first, on all ranks, and only then changes the job."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..runtime import collectives, kinds, log, report
from ..runtime.disk import pytorch_format
from ..runtime.errors import CheckpointFixError
from ..runtime.paths import AnyPath
from ..runtime.storage.provenance import note_origin
from ..runtime.wording import some_of
from . import _optimizers, _position, _rank_state
from ._guarding import verify
from ._job import Job, all_ranks_failing_together, explained
from ._matching import Pairing, Pairs
from ._names import Prefixes
from ._owners import Owned
from ._shards import fill
from ._sources import SavedState, open_saved_state


@dataclass(frozen=True)
class Restored:
    components: tuple[str, ...]  # Of "model", "optimizer", "scheduler", "scaler", "data", "rng".
    extra: dict[str, Any]
    config: Any  # As JSON gives it back, or None.


def load(
    path: AnyPath,
    model: torch.nn.Module,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    extra: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    weights_only: bool = False,
    rng: bool = True,
    keep: Prefixes = (),
    grow: Prefixes = (),
    helpers: Any = None,
) -> Restored:
    """Restores the given objects from `path`, or raises on every rank. Every rank calls it.

    `extra` holds defaults for what the checkpoint lacks. The `keep` prefixes keep their current
    values. Tensors under the `grow` prefixes may be larger than the saved ones.
    """
    doing, timer = f"load {path}", report.Timer("load", "pytorch")
    with all_ranks_failing_together(doing):
        job = Job(model, optimizer, scheduler, scaler, data, helpers)
        if weights_only:
            job.optimizers, job.schedulers, job.scaler, job.data = [], [], None, None
        checkpoint = open_saved_state(path)
    first_identity = collectives.broadcast_from_rank_0(lambda: checkpoint.identity)
    if collectives.all_gather_nonempty(checkpoint.identity != first_identity):
        # If the files have changed meanwhile, that is the error to report.
        with all_ranks_failing_together(doing), checkpoint.unchanged():
            pass
        raise CheckpointFixError(f"the ranks were given different checkpoints, such as {path}")
    with explained(doing):
        owned = Owned(model, job.helpers) if job.helpers else None
        live = _owned_weights(job, owned) if owned else job.tensors
        held = owned.state(job.optimizers[0], True) if owned and job.optimizers else {}
    with all_ranks_failing_together(doing), checkpoint.unchanged():
        pairing = Pairing(job, live, checkpoint, keep, grow)
        plan = _Plan(job, checkpoint, pairing, weights_only, rng)
        plan.add_optimizers(owned, held)
        restored = Restored(
            plan.components, {**(extra or {}), **checkpoint.extra()}, checkpoint.config()
        )

    # The loader goes first, since only its own load can tell whether the state fits.
    with all_ranks_failing_together(doing):
        if job.data is not None:
            _position.set_position(job.data, plan.own["data"], restored.extra)
    with (
        all_ranks_failing_together(f"{doing}, and the job is now partly loaded"),
        checkpoint.unchanged(),
    ):
        checkpoint.fill(pairing.weights)
        for name, value in plan.own.get("model", {}).items():
            if name in pairing.objects:
                pairing.objects[name] = value
            elif name in job.buffers - pairing.kept:
                fill(job.tensors[name], value)
    with explained(doing):
        if owned:
            owned.set_weights(live)
        if owned and job.optimizers:
            owned.set_state(job.optimizers[0], plan.optimizers[0])
    with all_ranks_failing_together(f"{doing}, and the job is now partly loaded"):
        job.commit(pairing.objects)
        plan.restore_the_rest(has_optimizers=not owned)
    timer.finish(checkpoint.path)
    note_origin(checkpoint.path, is_resume=bool(job.optimizers))
    if checkpoint.ranks:
        verify(
            job,
            checkpoint.path,
            pairing.kept | pairing.grown,
            "rng" in plan.components,
            "data" in plan.own,
        )
    else:
        log.unverified(
            f"loaded {', '.join(plan.components)}, not verified: another program saved {path}"
        )
    return restored


def _owned_weights(job: Job, owned: Owned) -> dict[str, torch.Tensor]:
    """Copies, since the model itself may hold only placeholders."""
    found = {name: each.clone() for name, each in owned.weights(on_every_rank=True).items()}
    found |= {name: found[tie[0]] for tie in job.ties() if tie[0] in found for name in tie}
    return {name: job.tensors[name] for name in job.buffers} | found


class _Plan:
    """All that a load will set beside the weights, read and checked."""

    def __init__(
        self, job: Job, checkpoint: SavedState, pairing: Pairing, weights_only: bool, rng: bool
    ) -> None:
        self._job, self._checkpoint, self._pairing = job, checkpoint, pairing
        self.optimizers: list[Any] = []
        same_ranks = checkpoint.ranks in (None, collectives.size())
        self.own = checkpoint.rank_state(collectives.rank()) if same_ranks else {}
        self._random = self.own.get("random") if rng and not weights_only else None
        for argument, live in job.kinds().items():
            saved = checkpoint.common.get("kinds", {}).get(argument)
            if saved and live and all([*saved, *live]) and saved != live:
                raise CheckpointFixError(
                    f"{checkpoint.path} holds the state of another kind of {argument}: "
                    f"{some_of(saved)}, not {some_of(live)}. To start afresh, leave `{argument}` "
                    "out of the call"
                )
        self._schedulers = self._saved_schedulers() if job.schedulers else []
        self._scaler = None if job.scaler is None else self._saved_scaler()
        if job.data is not None and not same_ranks:
            raise CheckpointFixError(
                f"{checkpoint.path} holds the data positions of {checkpoint.ranks} ranks, and the "
                f"job has {collectives.size()}. Leave `data` out of the call, and set the loader's "
                "position yourself, for example from a step count that you saved in `extra`"
            )
        if job.data is not None:
            self._required(self.own.get("data"), "data")
        if job.optimizers and pairing.cast:
            log.warn(
                f"the resume is not exact, since the dtype changes for {some_of(pairing.cast)}",
                kinds.STATE,
            )
        if job.optimizers and rng and not checkpoint.ranks:
            self._warn_of_random_state()

    @property
    def components(self) -> tuple[str, ...]:
        job = self._job
        present = {
            "model": True,
            "optimizer": job.optimizers,
            "scheduler": job.schedulers,
            "scaler": job.scaler is not None,
            "data": job.data is not None,
            "rng": self._random,
        }
        return tuple(name for name, is_present in present.items() if is_present)

    def add_optimizers(self, owned: Owned | None, held: dict[str, Any]) -> None:
        job, pairing = self._job, self._pairing
        if not job.optimizers:
            return
        saved = self._checkpoint.optimizer()
        if saved is None:
            raise CheckpointFixError(
                f"{self._checkpoint.path} holds no optimizer state. To start the optimizer afresh, "
                "load with weights_only=True"
            )
        if not owned:
            state = _optimizers.by_name(saved, job)
            pairs: Pairs = pairing.allocate(state)
            self.optimizers = _optimizers.packed_for(job, state, pairing.kept)
            self._checkpoint.fill(pairs)
            return
        if pairing.grown:
            raise CheckpointFixError("this optimizer's state cannot grow: use weights_only=True")
        state = owned.fitted(saved, held, pairing.kept)
        groups = job.optimizers[0].param_groups, state["param_groups"]
        self.optimizers = [state | {"param_groups": [*map(_optimizers.with_live_flags, *groups)]}]

    def restore_the_rest(self, has_optimizers: bool) -> None:
        job = self._job
        # Before the optimizer, whose rate a scheduler's load may set.
        for scheduler, state in zip(job.schedulers, self._schedulers, strict=True):
            scheduler.load_state_dict(state)
        for each in zip(job.optimizers, self.optimizers, strict=True) if has_optimizers else ():
            _optimizers.restore(*each)
        if self._scaler:
            job.scaler.load_state_dict(self._scaler)
        if self._random:  # Last, since all the others may draw.
            _rank_state.set_random_state(self._random)

    def _required(self, found: Any, argument: str) -> Any:
        if found is None:
            raise CheckpointFixError(
                f"{self._checkpoint.path} holds no state for `{argument}`. To start that afresh, "
                "leave it out of the call"
            )
        return found

    def _saved_schedulers(self) -> list[Any]:
        found = self._required(self._checkpoint.read(pytorch_format.SCHEDULER), "scheduler")
        states = found if isinstance(found, list) else [found]
        live = [each.state_dict() for each in self._job.schedulers]
        if [*map(_public_keys, states)] != [*map(_public_keys, live)]:
            raise CheckpointFixError(
                f"{self._checkpoint.path} holds the state of another kind or number of "
                "schedulers. To start afresh, leave `scheduler` out of the call"
            )
        return states

    def _saved_scaler(self) -> Any:
        """One that is switched off has an empty state."""
        found = self._checkpoint.read(pytorch_format.SCALER)
        return self._required(found or None, "scaler") if self._job.scaler.state_dict() else None

    def _warn_of_random_state(self) -> None:
        if self._random is None:
            lack = "no random state"
        elif collectives.size() > 1:
            lack = "one rank's random state, which every rank gets"
        else:
            return
        log.warn(
            f"{self._checkpoint.path} holds {lack}. To keep the job's own, pass rng=False",
            kinds.STATE,
        )


def _public_keys(state: dict[str, Any]) -> set[str]:
    """The others come and go between releases of torch."""
    return {key for key in state if not key.startswith("_") and key != "verbose"}
