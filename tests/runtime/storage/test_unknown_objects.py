"""Objects of classes that are not trusted: rebuilt, replaced or refused, and never run."""

import argparse
import collections
import copy
import dataclasses
import enum
import fractions
import functools
import gc
import io
import pickle
import sys
import types
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from megatron_ckpt_fix import CheckpointFixError
from megatron_ckpt_fix.runtime import settings
from megatron_ckpt_fix.runtime.disk.torch_zip import Archive
from megatron_ckpt_fix.runtime.storage import unknown_names
from megatron_ckpt_fix.runtime.storage.safe_pickle import trust
from megatron_ckpt_fix.runtime.storage.safe_pickle.trust import untrusted
from megatron_ckpt_fix.runtime.storage.safe_pickle.unpickling import (
    load_archive,
    load_pickle,
    names_in_extra_state,
)

RAN = []


def noting(name, then=lambda *arguments: None):
    def method(*arguments):
        RAN.append(name)
        return then(*arguments)

    return method


@dataclasses.dataclass
class Plain:
    value: object = None
    __post_init__ = noting("__post_init__")
    __setattr__ = noting("__setattr__", object.__setattr__)
    __call__ = noting("__call__")

    @dataclasses.dataclass(frozen=True)
    class Inner:
        value: object

    class Mode(enum.Enum):
        ON = "on"


@dataclasses.dataclass(slots=True)
class Slots:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    value: object
    other: int = 2


@dataclasses.dataclass
class Hooked:
    value: object
    __new__ = noting("__new__", lambda cls, *_: object.__new__(cls))
    __setstate__ = noting("__setstate__")


@dataclasses.dataclass(frozen=True)
class Hashed:
    value: object
    __hash__ = noting("__hash__", lambda self: 1)


@dataclasses.dataclass
class Finalised:
    __del__ = noting("__del__")


class Pair(typing.NamedTuple):
    first: object
    second: object


class Level(enum.IntEnum):
    LOW = 0
    _missing_ = classmethod(noting("_missing_"))


class Word(str, enum.Enum):
    YES = "yes"


class Shape(enum.Enum):
    BOX = (1, Plain.Inner(2))


class Access(enum.Flag):
    READ, WRITE, RUN = 1, 2, 4


class Bits(enum.IntFlag):
    A, B = 1, 2


class Unknown:
    def __init__(self, value=1):
        self.value = value

    __setstate__ = noting("__setstate__", lambda self, state: vars(self).update(state))


class Table(dict):
    pass


class Call:
    def __init__(self, function, *arguments):
        self.parts = function, arguments

    def __reduce__(self):
        return self.parts


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(trust, "_warned", set())
    monkeypatch.setattr(unknown_names, "_warned", set())


def saved(value, protocol=2):
    torch.save(value, file := io.BytesIO(), pickle_protocol=protocol)
    return file.getvalue()


def loaded(content, **options):
    gc.collect(0)
    RAN.clear()
    try:
        return load_archive(Archive(io.BytesIO(content), len(content)), **options)
    finally:
        assert RAN == []


def refused(content, **options):
    with pytest.raises(pickle.UnpicklingError, match="DISABLE=checkpoint-read-unchecked") as caught:
        loaded(content, **options)
    return {name.removeprefix(f"{__name__}.") for name in caught.value.names}


def rebuildable():
    members = [Plain.Mode.ON, Level.LOW, Word.YES, Shape.BOX, Access.READ, Bits(0)]
    return [
        *members,
        Plain(Plain.Inner((Word.YES, [Pair(1, Level.LOW)]))),
        {member: number for number, member in enumerate(members[:-1])},
        {Plain.Inner(1)},
        frozenset([(Word.YES, 1)]),
        collections.OrderedDict(a=Plain(1)),
        collections.deque([Plain(2)]),
        types.SimpleNamespace(mode=Plain.Mode.ON),
        FrozenSlots(Word.YES),
    ]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("key", ["args", "rerun_state_machine"])
def test_enums_and_dataclasses_are_rebuilt_unrun(key, protocol, caplog, monkeypatch):
    monkeypatch.setenv(settings.STRICT, "1")
    values = [*rebuildable(), Slots(3)]
    found = loaded(saved({key: argparse.Namespace(values=values)}, protocol))[key].values
    assert found == values and repr(found) == repr(values) and not caplog.text
    assert all(found[at] is values[at] for at in range(6))


@pytest.mark.parametrize("protocol", [0, 1])
def test_the_oldest_protocols(protocol):
    values = [Plain(Word.YES), Plain.Inner(1), FrozenSlots(1)]
    assert load_pickle(pickle.dumps(values, protocol), "file") == values


def test_flags_that_this_process_has_never_combined():
    access, bits = loaded(saved([Call(Access, 5), Call(Bits, 11)]))
    assert access is Access.READ | Access.RUN and bits is Bits(11)
    assert refused(saved([Call(Access, 64), Call(Level, 9)])) == {"Access", "Level"}


def test_tensors_sharing_and_cycles_survive():
    batch = Plain({"tokens": torch.arange(3)})
    batch.value["again"] = (batch,)
    array = numpy.array([None, batch], dtype=object)
    first, second = loaded(saved([batch, array]))
    assert first is second[1] is first.value["again"][0]
    assert first.value["tokens"].tolist() == [0, 1, 2]


def test_a_class_with_hooks_is_rebuilt_only_among_the_arguments():
    assert loaded(saved({"args": Hooked(4)}))["args"].value == 4
    assert refused(saved({"data": Hooked(4)})) == {"Hooked"}


def test_no_hash_or_finaliser_of_the_class_runs():
    content = saved({"args": [{(1, Hashed(1)): 2}, {Plain.Inner(Hashed(2))}, Hashed(3)]})
    table, members, free = loaded(content)["args"]
    assert repr(table) == f"{{(1, <placeholder for '{__name__}.Hashed'>): 2}}"
    assert "placeholder" in repr(members) and free.value == 3
    assert refused(saved({"data": {Hashed(1)}})) == {"Hashed"}
    assert refused(saved(Finalised())) == {"Finalised"}


def test_a_pickle_gets_no_rebuilt_object_to_call_or_to_pass_on():
    rebuild = torch._tensor._rebuild_from_type_v2
    for value in (Call(rebuild, Plain(), torch.Tensor, (), {}), Call(str, Plain()), slice(Plain())):
        assert refused(saved({"args": value})) == {"Plain"}
    assert refused(saved([Call(Plain(), 1), Call(Plain, 1)])) == {"Plain"}


def test_nothing_is_imported_and_no_module_is_asked(monkeypatch, tmp_path):
    (tmp_path / "not_imported.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    lazy = types.ModuleType("lazy")
    lazy.__getattr__ = noting("module")
    monkeypatch.setitem(sys.modules, "lazy", lazy)
    RAN.clear()
    with pytest.raises(CheckpointFixError, match=r"ALLOW=lazy\.A,not_imported\.A$"):
        load_pickle(b"\x80\2(cnot_imported\nA\n)\x81clazy\nA\n)\x81l.", "file")
    assert RAN == [] and "not_imported" not in sys.modules


def unknown_arguments():
    return argparse.Namespace(
        lr=0.5,
        thing=Unknown(Plain(Word.YES)),
        share=fractions.Fraction(1, 3),
        table=Table(a=1),
        act=functools.partial(max, 3),
        kind=Plain.Inner,
        lists=collections.defaultdict(Unknown),
    )


@pytest.mark.parametrize("key", ["args", "config", "model_cfg"])
@pytest.mark.parametrize("wrap", [lambda common: common, lambda common: [common]])
def test_other_objects_among_the_arguments_become_placeholders(key, wrap, caplog):
    content = saved(wrap({key: unknown_arguments(), "iteration": 3}))
    for _ in range(2):
        found = loaded(content)
    args = (found[0] if isinstance(found, list) else found)[key]
    assert args.lr == 0.5 and repr(args.thing) == f"<placeholder for '{__name__}.Unknown'>"
    (warning,) = caplog.messages
    assert "fractions.Fraction" in warning and f"{__name__}.Word" not in warning


def test_a_placeholder_can_be_handled_but_not_used():
    args = loaded(saved({"args": unknown_arguments()}))["args"]
    thing = args.thing
    assert copy.deepcopy(args) == copy.copy(args) == args and thing != 1 and thing in {thing}
    assert not hasattr(thing, "shape") and "Unknown" in f"{args}"
    for use in (bool, len, list, float, lambda x: x.value, lambda x: x(), lambda x: 2 * x):
        with pytest.raises(CheckpointFixError, match=rf"{__name__}\.Unknown.*{settings.ALLOW}"):
            use(thing)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_placeholder_is_saved_as_what_it_replaces(protocol, caplog, monkeypatch):
    content = saved({"args": unknown_arguments()}, protocol)
    for _ in range(2):
        content = saved(loaded(content))
    (warning,) = caplog.messages
    monkeypatch.setenv(settings.ALLOW, warning.partition("ALLOW=")[2].split()[0])
    ours = load_archive(Archive(io.BytesIO(content), len(content)))
    for args in (ours["args"], torch.load(io.BytesIO(content), weights_only=False)["args"]):
        assert (args.thing.value, args.share * 3, args.act(2)) == (Plain(Word.YES), 1, 3)
        assert (type(args.table), args.table, args.kind) == (Table, {"a": 1}, Plain.Inner)
        assert args.lists.default_factory is Unknown


@pytest.mark.parametrize("key", ["optimizer", "opt_param_scheduler", "rng_state", "model", "other"])
def test_training_state_never_gets_a_placeholder(key):
    shared = Unknown()
    for value in (Plain(Unknown()), {"config": Unknown()}, [shared]):
        assert refused(saved({"args": [shared, Table()], key: value})) == {"Unknown"}


def test_nor_does_a_strict_job_or_a_caller_that_wants_none(monkeypatch):
    content = saved({"args": Unknown()})
    assert refused(content, placeholders=False) == {"Unknown"}
    monkeypatch.setenv(settings.STRICT, "1")
    assert refused(content) == {"Unknown"}


def test_the_warning_at_a_save_is_what_the_load_does(caplog):
    freed = torch.ones(3)
    freed.untyped_storage().resize_(0)
    unknown_names.warn_of_untrusted_in_file({"args": rebuildable(), "w": [torch.ones(2), freed]})
    assert not caplog.text and freed.untyped_storage().nbytes() == 0
    unknown_names.warn_of_untrusted_in_file({"args": Unknown()})
    unknown_names.warn_of_untrusted_in_file({"data": [Table(), Plain()]})
    replaced, refusal = caplog.messages
    assert "will put placeholders" in replaced and replaced.endswith(
        f"ALLOW={__name__}.Unknown [trust]"
    )
    assert "will refuse" in refusal and refusal.endswith(f"ALLOW={__name__}.Table [trust]")


def test_threads_load_at_once_and_warn_once(caplog):
    content = saved({"args": [Unknown(), Plain.Inner(Word.YES)], "w": torch.arange(5)})
    with ThreadPoolExecutor(4) as pool:
        archives = [Archive(io.BytesIO(content), len(content)) for _ in range(16)]
        for each in pool.map(load_archive, archives):
            assert each["args"][1] == Plain.Inner(Word.YES) and each["w"].sum() == 10
    assert len(caplog.messages) == 1


def test_a_load_keeps_no_tensor_alive():
    content = saved({"args": [Plain.Mode.ON, Plain(torch.ones(2))]})
    gc.disable()
    try:
        tensor = weakref.ref(loaded(content)["args"][1].value)
        assert tensor() is None
    finally:
        gc.enable()


def factory(role):
    RAN.append("factory")


def other_function(path):
    RAN.append("other_function")


@dataclasses.dataclass
class CustomRecipe:
    """Pickles as Transformer Engine's does, which needs pydantic."""

    __module__ = "transformer_engine.common.recipe"
    qfactory: object


def test_a_custom_recipe_may_store_its_factory_but_not_call_it(monkeypatch):
    def unknown(*values):
        payload = torch.frombuffer(bytearray(pickle.dumps(values)), dtype=torch.uint8)
        return {name.rpartition(".")[2] for name in untrusted(names_in_extra_state(payload))}

    for name in ("transformer_engine", CustomRecipe.__module__):
        monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    recipe = CustomRecipe(factory)
    assert not unknown(recipe, torch.ones(2))
    for use in (Call(factory, 1), factory, Call(list, [factory]), argparse.Namespace(a=factory)):
        assert unknown(recipe, use) == {"factory"}
    assert unknown(CustomRecipe(other_function), Plain()) == {"other_function", "Plain"}
    job = types.ModuleType("global_vars")
    job._GLOBAL_ARGS = argparse.Namespace(fp8_quantizer_factory=f"{__name__}.other_function")
    monkeypatch.setitem(sys.modules, "megatron.training.global_vars", job)
    assert not unknown(CustomRecipe(other_function))
