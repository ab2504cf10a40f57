"""A `dp_reshardable` checkpoint resumes on another layout as a `fully_reshardable` one does.

tests/probes/layout_jobs.py makes the comparisons. `make layouts` sets SEEDS, and so runs them all.
"""

import contextlib
import os
from pathlib import Path

import pytest
from layout_pairs import NAMED, STRICTNESS, pair_of
from support import Jobs

FEW = ["tp", "virtual", "ep-ends"]  # For the matrix.


def chosen(seeds):
    """`40` is the named pairs and the first 40 seeds, and `17-18` is seed 17 alone."""
    if seeds is None:
        return FEW
    named = [] if "-" in seeds else NAMED
    return [*named, *map(str, range(*map(int, seeds.split("-"))))]


@pytest.fixture(scope="module")
def problems(tmp_path_factory, transformer_engine, resiliency):
    """Gives the checks that a pair fails. Its checkpoints and logs then stay in pytest's folder."""
    folder = tmp_path_factory.mktemp("pairs")
    path = [Path(__file__).parent, transformer_engine, *resiliency]
    with contextlib.ExitStack() as stack:
        jobs = {
            adam: stack.enter_context(Jobs("layout_jobs.py", adam, folder, path=path))
            for adam in ("native", "fused")
        }
        yield lambda name, mishap="": jobs[pair_of(name).scenarios()[0].adam][name, mishap]


@pytest.mark.job
@pytest.mark.release
@pytest.mark.usefixtures("reshardable_formats")
class TestPairs:
    @pytest.mark.parametrize("name", chosen(os.environ.get("SEEDS")))
    @pytest.mark.sample(name=["virtual"])
    def test_a_pair_of_layouts(self, name, problems):
        assert problems(name) == {}, pair_of(name)

    @pytest.mark.full("it needs runs of its own")
    @pytest.mark.parametrize(
        ("name", "words"), [("two-loss-scales", "loss scale"), ("two-embeddings", "embedding")]
    )
    def test_the_guard_names_what_a_layout_has_no_room_for(self, name, words, problems):
        found = problems(name)
        assert found.keys() == {"resume's warnings", "resume's verdict"}
        assert words in found["resume's warnings"][0]

    @pytest.mark.full("it tests the sweep itself")
    def test_stock_cannot_resume(self, problems):
        assert problems("tp", "stock").keys() == {"resume"}

    def test_every_check_notices_a_wrong_map(self, problems):
        found = problems("buckets", "wrong map")
        assert "first moments in step 3" in found["steps"]
        assert "first moments in step 3" in found["round trip's steps"]
        assert "decoder.final_layernorm.bias: exp_avg" in found["resume's state"]
        assert found["round trip's state"] and found["resume's verdict"]
        assert "first moments differ" in found["resume's warnings"][0]


def test_the_named_pairs_have_every_kind_of_strictness():
    assert {pair.strict for pair in NAMED.values()} == set(STRICTNESS)
