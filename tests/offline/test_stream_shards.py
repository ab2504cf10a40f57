"""The commands on a checkpoint in which each rank has a shard for its random streams."""

import pickle

import torch
from commands import differences, findings, report
from support import TESTS

from tools.synthetic import write

NOTE = "ckpt_fix_rng_shards"


def saved(folder, *seeds):
    record = {"version": 2, "world_size": len(seeds), "sharded": True}
    entries = {f"rng_state/shard_{n}_{len(seeds) + 1}": [{"seed": s}] for n, s in enumerate(seeds)}
    entries |= {
        "w": torch.ones(2),
        "rng_state/shard_0.0_1.1": [{"seed": seeds[0], "ckpt_fix_rank_streams": record}],
    }
    return write(folder, entries, {"iteration": 1, NOTE: record})


def test_the_sample_is_healthy():
    sample = TESTS / "samples/streams-v2"
    assert findings(sample) == {} and differences(sample, sample) == {}
    assert report("inspect", sample)["bytes"]["random state"] > 5000


def test_diff_names_the_rank_whose_streams_differ(tmp_path):
    found = differences(saved(tmp_path / "a", 1, 2), saved(tmp_path / "b", 1, 3))
    assert list(found) == ["rng_state/shard_1_3.0.seed"]


def test_diff_leaves_out_the_streams_of_another_number_of_ranks(tmp_path):
    a, b = saved(tmp_path / "a", 1, 2), saved(tmp_path / "b", 1, 2, 3)
    (reason,) = report("diff", a, b)["not_compared"]
    assert "kept for 1x1 and 2 ranks in A and for 1x1 and 3 in B" in reason
    assert reason.endswith("--ignore rng_state")
    assert report("diff", a, b, "--ignore", "rng_state")["status"] == 0


def test_convert_keeps_the_shards_and_their_note_together(tmp_path):
    source = saved(tmp_path / "a", 1, 2)
    for name, flags in (("whole", ()), ("weights", ("--weights-only",))):
        assert report("convert", source, tmp_path / name, *flags)["status"] == 0
        has_shards = b"rng_state/shard_1_3" in (tmp_path / name / ".metadata").read_bytes()
        assert has_shards == (NOTE in torch.load(tmp_path / name / "common.pt")) == (not flags)


def test_convert_keeps_the_order_that_megatrons_check_needs(tmp_path):
    def listed(folder):
        index = pickle.loads((folder / ".metadata").read_bytes())
        return [key for key in index.state_dict_metadata if key.startswith("rng_state")]

    source = saved(tmp_path / "a", 1, 2)
    index = pickle.loads((source / ".metadata").read_bytes())
    index.state_dict_metadata = dict(reversed(index.state_dict_metadata.items()))
    (source / ".metadata").write_bytes(pickle.dumps(index))  # No longer the order in the files.
    assert report("convert", source, tmp_path / "b")["status"] == 0
    assert listed(tmp_path / "b") == listed(source)
