"""The requeue campaign's tests. Both loops inherit them."""

import os
from collections import Counter

import pytest
from expectations import at_least
from requeue_campaign import Campaign, Setup

# "40" is the first 40 seeds, and "17-18" is seed 17 alone.
SEEDS = range(*map(int, os.environ.get("SEEDS", "4").split("-")))
LAUNCHES = 6  # Between a seed's first and its last.


def setup_of(seed, release):
    """Any eight seeds in a row have every setup."""
    # From 0.20.1 only nvidia-resiliency-ext saves asynchronously, and its worker needs a GPU.
    can_be_async = at_least(release, "0.17.1") and not at_least(release, "0.20.1")
    return Setup(1 + seed % 2, bool(seed & 2), bool(seed & 4) and can_be_async)


class Requeues:
    """Needs the fixture `loop`, a `Launches`."""

    @pytest.fixture(scope="class")
    @classmethod
    def totals(cls):
        counts = Counter()
        yield counts
        print("", *(f"{count:6} {what}" for what, count in sorted(counts.items())), sep="\n")

    @pytest.mark.full("one short seed stands in")
    @pytest.mark.parametrize("seed", SEEDS)
    def test_a_requeued_run_ends_as_the_unbroken_one(self, loop, release, seed, totals):
        totals.update(Campaign(loop, setup_of(seed, release), seed, LAUNCHES).run())

    def test_a_short_seed(self, loop, release):
        seed = 6 if loop.is_bridge else 3
        counts = Campaign(loop, setup_of(seed, release), seed, 3).run()
        assert counts["recoveries"] + counts["rollbacks by `rollback`"] > 0, counts

    @pytest.mark.full("it needs runs of its own")
    def test_the_campaign_fails_without_the_variable(self, loop, release):
        with pytest.raises(AssertionError, match=r"(must not stop|from the wrong place)\n"):
            for seed in range(0, 16, 2):
                Campaign(loop, setup_of(seed, release), seed, LAUNCHES, has_variable=False).run()
