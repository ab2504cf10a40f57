"""What a job may do to its training loop. Each function takes the loop's module."""

import errno
import functools
import itertools
import os
import shutil
from pathlib import Path

from loop_datasets import no_spare_samples, ten_augmented_samples, ten_samples  # noqa: F401


def own_train(loop):
    """As far as the guard can tell, this `train` need not keep Megatron's counters."""
    train = loop.train
    loop.train = lambda *args, **kwargs: train(*args, **kwargs)


def saving_without(loop, *paths):
    """As a converter or another framework saves. A path is keys or attributes, joined by `/`."""
    import copy
    import importlib

    checkpointing = importlib.import_module(f"{loop.__package__}.checkpointing")
    generate = checkpointing.generate_state_dict

    def without(node, first, *rest):
        node = copy.copy(node)
        members = node if isinstance(node, dict | list) else vars(node)
        key = int(first) if isinstance(node, list) else first
        if rest:
            members[key] = without(members[key], *rest)
        else:
            del members[key]
        return node

    def generate_less(*args, **kwargs):
        state = generate(*args, **kwargs)
        for path in paths:
            state = without(state, *path.split("/"))
        return state

    checkpointing.generate_state_dict = generate_less


def saving_no_format(loop):
    """As a framework whose content metadata does not name the optimizer's format."""
    from megatron.core import dist_checkpointing

    save = dist_checkpointing.save

    def save_less(*args, content_metadata, **kwargs):
        less = {k: v for k, v in content_metadata.items() if k != "distrib_optim_sharding_type"}
        return save(*args, content_metadata=less, **kwargs)

    dist_checkpointing.save = save_less


def saving_no_flags(loop):
    """As the train state of Megatron-LM, which Bridge also reads."""
    from megatron.bridge.training.state import TrainState

    whole = TrainState.state_dict
    TrainState.state_dict = lambda self: {k: v for k, v in whole(self).items() if k[:3] != "do_"}


def restoring_a_loader(loop):
    """As Bridge does for Energon's loader, at iteration 3 and from a folder that is not there."""
    from types import SimpleNamespace

    from megatron.bridge.training.checkpointing import maybe_load_dataloader_state

    batches = SimpleNamespace(iterable=SimpleNamespace(restore_state=None))
    maybe_load_dataloader_state(batches, 3, "nowhere", pg_collection=None)


def new_beta_after_the_load(loop):
    from megatron.core.optimizer import DistributedOptimizer

    load = DistributedOptimizer.load_state_dict

    @functools.wraps(load)
    def load_and_set(self, state):
        load(self, state)
        for group in self.optimizer.param_groups:
            group["betas"] = group["betas"][0], 0.5

    DistributedOptimizer.load_state_dict = load_and_set


def _reject_step(step, fatal=True, transient=False):
    """Has the rerun state machine find an odd result at the end of that step's passes."""
    import torch
    from megatron.core.rerun_state_machine import RerunStateMachine

    should_run, passes = RerunStateMachine.should_run_forward_backward, itertools.count(1)

    def validate_and_ask(self, batches):
        if self.state.name in ("INITIAL_RUN", "RERUNNING_IN_PLACE", "RERUNNING_FROM_CHECKPOINT"):
            result = torch.tensor(float(next(passes)) if transient else 1.0)
            self.validate_result(
                result, lambda _: self.current_iteration == step, "odd", fatal=fatal
            )
        return should_run(self, batches)

    RerunStateMachine.should_run_forward_backward = validate_and_ask


def odd_step_4(loop):
    _reject_step(4)


def odd_step_5(loop):
    _reject_step(5)


def transient_fault_in_step_5(loop):
    """It is saved, as every release up to 0.17.1 does by itself."""
    from megatron.core.rerun_state_machine import RerunStateMachine

    _reject_step(5, transient=True)
    ask = RerunStateMachine.should_checkpoint_and_exit
    RerunStateMachine.should_checkpoint_and_exit = lambda self: (ask(self)[1], *ask(self)[1:])


def replay_on_another_node(loop):
    real = os.uname()
    os.uname = lambda: os.uname_result((real[0], "another-node", *real[2:]))
    _reject_step(None, fatal=False)


def replay_with_a_loader_one_step_ahead(loop):
    """Where a loader that saves its own position is, once it has been restored."""
    from megatron.core.rerun_state_machine import RerunDataIterator

    class Loader:
        def __init__(self, batches):
            self._batches = itertools.islice(batches, 2, None)
            if hasattr(loop, "get_args"):  # Megatron-LM's scripts add the option themselves.
                loop.get_args().dataloader_save = f"{loop.get_args().save}/loader"

        def __next__(self):
            return next(self._batches)

        def save_state(self):
            return {}

        def restore_state(self, state):
            pass

    start = RerunDataIterator.__init__
    RerunDataIterator.__init__ = lambda self, batches: start(self, Loader(batches))
    replay_on_another_node(loop)


def die_before_saving_step_2(loop):
    from megatron.core import dist_checkpointing

    save = dist_checkpointing.save

    def save_or_die(state, folder, *args, **kwargs):
        if folder.endswith("iter_0000002"):
            os._exit(9)
        return save(state, folder, *args, **kwargs)

    dist_checkpointing.save = save_or_die


def rerun_state_of_0_13(loop):
    """Every save has it, with a shard for each pipeline and tensor rank."""
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.rerun_state_machine import RerunStateMachine

    def state_dict(self, *args, **kwargs):
        shard = ShardedObject("rerun_state_machine_state", {"state": self.state}, (1, 1), (0, 0))
        return {"mode": self.mode, "sharded": shard}

    RerunStateMachine.state_dict = state_dict


def slow_saves(loop):
    """Only the first asynchronous save ends before training does. A harmful deletion is marked."""
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

    finalize, remove, ended = AsyncCallsQueue.maybe_finalize_async_calls, shutil.rmtree, []

    def finalize_late(self, blocking=False, *args, **kwargs):
        if ended and not blocking:
            return []
        ended.extend(now := finalize(self, True, *args, **kwargs))
        return now

    def mark_and_remove(folder, *args, **kwargs):
        folder = Path(folder)
        tracker = folder.with_name("latest_checkpointed_iteration.txt")
        if folder.name.startswith("iter_") and int(folder.name[5:]) >= int(tracker.read_text()):
            folder.with_name("harmed").touch()
        remove(folder, *args, **kwargs)

    start = AsyncCallsQueue.__init__  # The loops insist on a worker that needs a GPU.
    AsyncCallsQueue.__init__ = lambda self, persistent=False: start(self)
    AsyncCallsQueue.warmup_persistent_caller = lambda *args, **kwargs: None
    AsyncCallsQueue.maybe_finalize_async_calls, shutil.rmtree = finalize_late, mark_and_remove


def recovering(loop, *variables):
    os.environ["MEGATRON_CKPT_FIX_RECOVER"] = "1"
    os.environ.update(each.split("=") for each in variables)


def recovering_read_only(loop, folder):
    """By what the job is told, since the tests may run as root."""
    recovering(loop)
    access = os.access

    def denying(path, mode, **options):
        is_denied = mode & os.W_OK and str(path).startswith(folder)
        return not is_denied and access(path, mode, **options)

    os.access = denying


def recovering_with_read_errors(loop, file):
    """Only the last rank meets them, as on one bad node."""
    import torch.distributed as dist

    recovering(loop)
    preadv = os.preadv

    def failing(descriptor, *arguments):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(file):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(descriptor, *arguments)

    if dist.get_rank() == dist.get_world_size() - 1:
        os.preadv = failing


def longer_folder_names(loop):
    import importlib

    checkpointing = importlib.import_module(f"{loop.__package__}.checkpointing")
    name = checkpointing.get_checkpoint_name
    checkpointing.get_checkpoint_name = lambda *args, **kwargs: name(*args, **kwargs).replace(
        "iter_", "iter_0"
    )
