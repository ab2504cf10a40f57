"""What a job may do to its training loop. Each function takes the loop's module."""

import functools


def own_train(loop):
    """As far as the guard can tell, this `train` need not keep Megatron's counters."""
    train = loop.train
    loop.train = lambda *args, **kwargs: train(*args, **kwargs)


def new_beta_after_the_load(loop):
    from megatron.core.optimizer import DistributedOptimizer

    load = DistributedOptimizer.load_state_dict

    @functools.wraps(load)
    def load_and_set(self, state):
        load(self, state)
        for group in self.optimizer.param_groups:
            group["betas"] = group["betas"][0], 0.5

    DistributedOptimizer.load_state_dict = load_and_set
