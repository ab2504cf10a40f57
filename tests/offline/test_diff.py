"""`diff`, against what torch says of the same values."""

import argparse
import enum
import math

import numpy
import pytest
import torch
from commands import differences, refusal, report, run
from hypothesis import given, settings
from hypothesis import strategies as st
from states import BUCKET, MASTER, MEAN, bucket, common, random, save, seal, tensors

from tools.synthetic import Piece, Sharded, cut, write


class Colour(enum.Enum):
    RED, BLUE = 1, 2


@settings(max_examples=30)
@given(data=st.data(), shape=st.lists(st.integers(1, 5), max_size=3))
def test_any_two_shardings_count_each_element_once(tmp_path_factory, data, shape):
    one = random(*shape)
    changed = random(*shape, seed=data.draw(st.integers(1, 99))) > 0.01
    other = torch.where(changed, one + 1, one)
    folders = []
    for tensor in (one, other):
        cuts = [sorted(data.draw(st.sets(st.integers(1, n))) - {n}) for n in shape]
        folders.append(write(tmp_path_factory.mktemp("d") / "c", {"w": cut(tensor, *cuts)}))
    found = report("diff", *folders)
    assert found["elements"] == one.numel()
    counts = [each["elements"]["differing"] for each in found["differences"]]
    assert counts == [int(changed.sum())] * bool(changed.any())


@pytest.mark.parametrize(
    "dtype",
    [
        "float64",
        "float32",
        "float16",
        "bfloat16",
        "float8_e4m3fn",
        "float8_e5m2",
        "int64",
        "int16",
        "uint8",
    ],
)
def test_how_much_they_differ(tmp_path, dtype):
    dtype = getattr(torch, dtype)
    one, other = ((random(700, 500, seed=seed).abs() * 400 + 1).to(dtype) for seed in (0, 1))
    a = write(tmp_path / "a", {"w": cut(one, [600])})
    b = write(tmp_path / "b", {"w": other.T.contiguous().T})
    gap = (one.double() - other.double()).abs()
    assert differences(a, b)["w"]["elements"] == {
        "compared": 350_000,
        "differing": int((gap > 0).sum()),
        "max_absolute": gap.max().item(),
        "max_relative": (gap / other.double()).max().item(),
    }


@pytest.mark.parametrize("dtype", [torch.complex128, torch.bool, torch.float8_e8m0fnu])
def test_types_without_an_order_are_compared_too(tmp_path, dtype):
    one, other = torch.ones(2, 3, dtype=dtype), torch.ones(2, 3, dtype=dtype)
    other.view(torch.uint8)[1, -1] ^= 1
    a, b = write(tmp_path / "a", {"w": one}), write(tmp_path / "b", {"w": other})
    assert differences(a, a) == {} and differences(a, b)["w"]["elements"]["differing"] == 1


@pytest.mark.parametrize(
    ("one", "other", "flags", "differs"),
    [
        (0.0, -0.0, [], True),
        (0.0, -0.0, ["--atol", "0"], False),
        (math.nan, math.nan, [], False),
        (math.nan, 1.0, ["--atol", "9", "--rtol", "9"], True),
        (1.0, math.inf, ["--rtol", "9"], True),
        (-math.inf, math.inf, ["--atol", "9"], True),
        (1.0, 1.25, ["--atol", "0.25"], False),
        (1.0, 1.25, ["--atol", "0.24"], True),
        (1.0, 2.0, ["--rtol", "0.5"], False),
        (2.0, 1.0, ["--rtol", "0.5"], True),
        (1, 2, ["--atol", "5"], True),
    ],
)
def test_tolerances_hold_alike_for_tensors_and_plain_numbers(tmp_path, one, other, flags, differs):
    a, b = (
        write(tmp_path / name, {"w": torch.tensor([v])}, {"x": v, "list": [v] * 20})
        for name, v in (("a", one), ("b", other))
    )
    assert list(differences(a, b, *flags)) == ["common.list", "common.x", "w"] * differs


def state_dict(value):
    module = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.constant_(module.weight, value)
    return module.state_dict()


def cycle():
    outer = [1]
    outer.append(outer)
    return outer


@pytest.mark.parametrize(
    ("one", "other", "key"),
    [
        (1, 1.0, ""),
        (1, True, ""),
        (None, 0, ""),
        (2**70, 2**70 + 1, ""),
        (-1, 2**64 - 1, ""),
        ("a", "b", ""),
        (b"\xff", b"\xfe", ""),
        ([1], (1,), ""),
        ([], {}, ""),
        ([1, 2], [1, 2, [3, 4]], ".2"),
        ([*range(99)], [*range(98), 0], ""),
        ({"1": 0, 1: 0}, {"1": 5, 1: 0}, ".'1'"),
        (state_dict(1.0), state_dict(2.0), ".weight"),
        ({1, 2}, {1, 3}, ".1"),
        (Colour.RED, Colour.BLUE, ""),
        (torch.float16, torch.bfloat16, ""),
        (argparse.Namespace(lr=1, a=2), argparse.Namespace(a=2, lr=3), ".lr"),
        (numpy.arange(5), numpy.array([0, 1, 2, 3, 5]), ""),
        (numpy.zeros(2, "f4"), numpy.zeros(2, "i4"), ""),
        (torch.zeros(3), torch.zeros(1, 3), ""),
        (torch.nn.Parameter(torch.zeros(3)), torch.nn.Parameter(torch.ones(3)), ""),
        (cycle(), [1, 2], ".1"),
    ],
)
def test_everything_that_is_not_a_tensor(tmp_path, one, other, key):
    a, b = (
        write(tmp_path / name, {"thing/shard_0_1": {"v": value}}, {"v": value})
        for name, value in (("a", one), ("b", other))
    )
    assert differences(a, a) == {}
    assert list(differences(a, b)) == [f"common.v{key}", f"thing/shard_0_1.v{key}"]


def test_keys_shapes_and_files(tmp_path):
    part = Sharded((4,), [Piece((0,), torch.ones(2))])
    a = write(tmp_path / "a", {"a": random(2), "s": random(2), "t": random(2), "p": part, "o": 1})
    b = write(tmp_path / "b", {"s": random(3), "t": random(2).half(), "p": torch.ones(4)})
    for folder in (a, b):
        (folder / "tokenizer").mkdir()
        (folder / "tokenizer/vocabulary").write_text(folder.name)
        torch.save({"step": torch.tensor(ord(folder.name))}, folder / "train_state.pt")
    assert {key: (each["a"], each["b"]) for key, each in differences(a, b).items()} == {
        "a": ("float32 [2]", None),
        "o": ("an object", None),
        "p": ("2 stored elements, 2 of them shared", "4 stored elements, 2 of them shared"),
        "s": ("float32 [2]", "float32 [3]"),
        "t": ("float32 [2]", "float16 [2]"),
        "tokenizer/vocabulary": ("a file of 1 bytes", "a file of 1 bytes"),
        "train_state.pt.step": ("97", "98"),
    }


def test_how_it_is_stored_is_no_difference(tmp_path):
    a, b = (
        seal(save(tmp_path / "a")),
        write(tmp_path / "b", tensors() | {"common_state/shard_0_1": common()}),
    )
    status, out, _ = run("diff", a, b)
    assert status == 0 and out.startswith("A and B are equal bit for bit: 4 tensors")


def test_ignore(tmp_path):
    state = tensors()
    a = save(tmp_path / "a", state, common(save="a"))
    b = save(tmp_path / "b", state | {MEAN: state[MASTER]}, common(save="b"))
    assert list(differences(a, b)) == ["common.args.save", MEAN]
    assert list(differences(a, b, "--ignore", "optimizer")) == ["common.args.save"]
    assert differences(a, b, "--ignore", "*.exp_avg", "--ignore", "common.args") == {}
    found = report("diff", a, b, "--ignore", "optim")
    assert len(found["differences"]) == 2 and "--ignore optim" in found["notes"][0]
    assert "nothing to compare" in refusal("diff", a, b, "--ignore", "*")


@settings(max_examples=15)
@given(sizes=st.lists(st.integers(1, 300), min_size=1, max_size=6), ranks=st.integers(1, 4))
def test_exactly_the_padding_is_masked(tmp_path_factory, sizes, ranks):
    params, folder = (
        [random(n, seed=seed) for seed, n in enumerate(sizes)],
        tmp_path_factory.mktemp("d"),
    )
    sides = []
    for side, key in enumerate(
        [BUCKET, BUCKET.replace("param_torch:bfloat16", "(torch.bfloat16, torch.float32)")]
    ):
        state = {f"w{n}": param.bfloat16() for n, param in enumerate(params)}
        state[key + "param"] = bucket(params, ranks, filler=float(side))
        state[key + "exp_avg"] = bucket([param + side for param in params], ranks, float(side))
        sides.append(write(folder / str(side), state))
    ((key, found),) = differences(*sides).items()
    assert key == BUCKET + "exp_avg"
    assert found["elements"]["compared"] == found["elements"]["differing"] == sum(sizes)
