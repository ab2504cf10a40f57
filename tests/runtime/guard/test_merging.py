"""The record that the ranks' parcels give, against its definition."""

import json
from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st
from merged_ranks import delivered, merged

from megatron_ckpt_fix.runtime.disk.guard_record import checksum
from megatron_ckpt_fix.runtime.guard.snapshot import Snapshot

COMPONENTS = st.sampled_from(["weights", "buffers", "first moments", "other optimizer state"])
NAMES = st.sampled_from(["a", "b", "a factor"])
VALUES = st.sampled_from([0, 1, 2**63, 2**64 - 1])
FACTS = st.tuples(st.just("steps"), st.sampled_from(['{"step": 1}', '{"step": 2}']))


def snapshot(sums, kinds, **more):
    return Snapshot([], {}).as_plain() | {"sums": sums, "kinds": kinds, **more}


@st.composite
def jobs(draw):
    """Some ranks are replicas of an earlier one, and any may hold a share of another's copy."""
    snapshots, drawn = [], []
    for rank in range(draw(st.integers(1, 6))):
        holders = st.sampled_from([None, *range(rank)])
        keys = st.tuples(COMPONENTS, NAMES, st.sampled_from([(0,), (4,)]), holders)
        fresh = st.dictionaries(keys, VALUES, max_size=6)
        drawn.append(draw(st.sampled_from(drawn) | fresh if drawn else fresh))
        sums = {(*key, rank if at is None else at): v for (*key, at), v in drawn[-1].items()}
        kind = draw(st.sampled_from(["8 float32", "8 ", "local float32"]))
        facts = draw(
            st.dictionaries(
                FACTS, st.lists(NAMES | st.sampled_from(["", f"a (rank {rank})"]), min_size=1)
            )
        )
        snapshots.append(snapshot(sums, {key[:2]: kind for key in sums}, facts=facts))
    return snapshots


def tensors_by_definition(snapshots):
    found = defaultdict(dict)
    for key in {key for each in snapshots for key in each["kinds"]}:
        sums = [(k[2:], v) for each in snapshots for k, v in each["sums"].items() if k[:2] == key]
        boxes = defaultdict(list)
        for place in sorted({place for place, _ in sums}):
            boxes[place[0]].append(sum(value for at, value in sums if at == place) % 2**64)
        copies = list(boxes.values())
        total = sum(held[0] for held in copies) % 2**64
        kind = max(each["kinds"].get(key, "") for each in snapshots)
        differ = any(len(set(held)) > 1 for held in copies)
        found[key[0]][key[1]] = [f"{total:x}", kind, *[checksum(copies)] * differ]
    return found


@given(jobs())
def test_the_record_has_the_values_of_version_1(snapshots):
    record, facts = merged(snapshots).record, defaultdict(set)
    assert record["tensors"] == tensors_by_definition(snapshots)
    for fact, names in (item for each in snapshots for item in each["facts"].items()):
        facts[fact].update(names)
    assert record["facts"] == [[k, json.loads(text), sorted(n)] for (k, text), n in facts.items()]


def replica(rank, odd_rank=None):
    """It has 200 weights with long names, and a share of the moment of one."""
    names = [f"decoder.layers.{number}.self_attention.linear_qkv.weight" for number in range(200)]
    sums = {("weights", name, (0, 0), rank): 7 + (rank == odd_rank) for name in names}
    sums["first moments", names[rank], (0, 0), 0] = rank
    facts = {("steps", '{"step": 1}'): [names[rank]]}
    return snapshot(sums, dict.fromkeys((key[:2] for key in sums), "8x8 float32"), facts=facts)


def test_a_further_replica_sends_no_name_and_no_weight():
    def sent(size, odd_rank=None):
        return delivered([replica(rank, odd_rank) for rank in range(size)])[1]

    assert sent(3) > 200 * 50
    assert sent(13) - sent(3) == 10 * 3 * 8  # Two cells and one sum.
    assert sent(13, odd_rank=5) - sent(13) == 200 * 2 * 8  # Its sums, without their names.


def test_replicas_share_the_names_that_are_recorded_for_each_rank():
    def sent(size):
        names = [[f"weight {number} (rank {rank})" for number in range(50)] for rank in range(size)]
        return delivered([snapshot({}, {}, facts={("steps", "{}"): each}) for each in names])[1]

    assert sent(9) == sent(2)


def test_one_odd_replica_is_noticed():
    weights = merged([replica(rank, 5) for rank in range(9)]).record["tensors"]["weights"]
    assert {tuple(entry) for entry in weights.values()} == {
        ("7", "8x8 float32", checksum([[7] * 5 + [8] + [7] * 3]))
    }
