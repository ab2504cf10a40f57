"""The selftest's GPT and optimizer, for the frameworks whose own models need a GPU."""

from unittest import mock

import torch
from digests import fingerprint

from megatron_ckpt_fix.selftest import job, model
from megatron_ckpt_fix.selftest.scenarios import Scenario, Shape


def new_job(seed, adapt=None, **options):
    """`adapt` changes the bare model, before it gets its buffers and its optimizer."""
    build = model.GPTModel

    def build_adapted(*args, **kwargs):
        gpt = build(*args, **kwargs)
        if adapt:
            adapt(gpt)
        return gpt

    with mock.patch.object(model, "GPTModel", build_adapted):
        return job.Job(Scenario("framework", "fused", shape=Shape(qwen=True), **options), seed)


def train(each, step):
    losses = each.train_step(step)
    return fingerprint(each.model, each.optimizer, losses)


def score(wrapped, step):
    """A pass without gradients, as for the log-probabilities of a rollout."""
    wrapped.eval()
    with torch.no_grad():
        job._forward(iter([job._batch(step, Shape().vocabulary)]), wrapped)
    wrapped.train()
