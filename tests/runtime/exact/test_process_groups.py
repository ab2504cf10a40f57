import collections
import dataclasses
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_ckpt_fix.runtime.exact.process_groups import without_process_groups

GROUP = torch.distributed.ProcessGroup(0, 1)
Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


def expected(value):
    if isinstance(value, dict):
        return {key: expected(item) for key, item in value.items() if item is not GROUP}
    if isinstance(value, Pair):
        return Pair(*map(expected, value))
    if isinstance(value, list | tuple | collections.deque):
        return type(value)(map(expected, value))
    if isinstance(value, Frozen):
        return Frozen(expected(value.value))
    return None if value is GROUP else value


states = st.recursive(
    st.one_of(st.integers(), st.just(GROUP)),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(collections.deque),
        st.tuples(inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Frozen, inner),
        st.dictionaries(st.text(max_size=2), inner),
    ),
    max_leaves=12,
)


@given(states)
def test_groups_go_and_everything_else_stays(value):
    state = {"value": value}
    before = repr(state)
    assert pickle.loads(pickle.dumps(without_process_groups(state))) == expected(state)
    assert repr(state) == before


def test_only_what_leads_to_a_group_is_copied():
    clean = {"tensor": torch.ones(2), "list": [1]}
    assert without_process_groups(clean) is clean
    assert without_process_groups({"clean": clean, "group": GROUP})["clean"] is clean


def test_cycles_sets_and_keys():
    state = collections.OrderedDict(group=GROUP, set={GROUP, 1}, by_group={GROUP: 1})
    state["itself"] = [state]
    with pytest.raises(TypeError):
        pickle.dumps(state)
    result = pickle.loads(pickle.dumps(without_process_groups(state)))
    assert list(result) == ["set", "by_group", "itself"]
    assert (result["set"], result["by_group"]) == ({None, 1}, {None: 1})
    assert result["itself"][0] is result
