"""The live engine on a toy package, for the shapes of Python code that it must mind."""

import functools
import importlib
import inspect
import py_compile
import sys
import traceback
import zipfile

import pytest

from megatron_ckpt_fix.engine.fix import Edit, Fix, Marker, Place, Replace
from megatron_ckpt_fix.engine.import_hook import PostImportHook
from megatron_ckpt_fix.engine.live import Live

SHAPES = """
from __future__ import annotations
import functools

def decorator(function):
    @functools.wraps(function)
    def wrapper(*args):
        return "wrapped " + function(*args)
    return wrapper

def plain(suffix=""):
    def inner(x: Undefined): pass
    word = "stock"
    return word + suffix

class Base:
    def method(self):
        return "base "

class Child(Base):
    __private = "private "

    @decorator
    def method(self):
        word = "stock"
        return super().method() + self.__private + (lambda: word)()

    @staticmethod
    def static():
        word = "stock"
        return word
"""
OTHER = "def other():\n    word = 'stock'\n    return word\n"


def edit(function, code="word = 'fixed'", module="shapes", anchor="word = 'stock'", **options):
    return Edit.of(Replace(Place(f"toy.part.{module}", function), anchor, code), **options)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Starts an engine with one fix for each keyword; returns a function that gives the states."""
    package = tmp_path / "toy" / "part"
    package.mkdir(parents=True)
    for name, text in {"__init__": "", "shapes": SHAPES, "other": OTHER}.items():
        (package / f"{name}.py").write_text(text)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.syspath_prepend(tmp_path)

    def start(**edits):
        live = Live([Fix(name, "", "", "", each) for name, each in edits.items()], None)
        modules = {"toy.part.shapes", "toy.part.other"}
        PostImportHook(modules, lambda module: live.sync(edits, module)).install()
        return lambda enabled=edits: {n: o.state.value for n, o in live.sync(enabled, None).items()}

    yield start
    for name in [name for name in sys.modules if name.split(".")[0] in ("toy", "late")]:
        del sys.modules[name]


def shapes():
    return importlib.import_module("toy.part.shapes")


def test_decorators_closures_super_and_private_names(toy):
    instance, alias = type("Sub", (shapes().Child,), {})(), shapes().plain
    longer = "# Longer.\nword = 'fixed'"
    states = toy(a=[edit(f, longer) for f in ("plain", "Child.method", "Child.static")])
    assert states() == {"a": "applied"}
    assert instance.method() == "wrapped base private fixed"
    assert (alias(), alias("!"), instance.static()) == ("fixed", "fixed!", "fixed")
    assert states([]) == {"a": "disabled"}
    assert instance.method() == "wrapped base private stock"


def test_tracebacks_and_inspect_show_the_lines_that_ran(toy):
    toy(a=[edit("plain", "# Longer.\nword = 1"), edit("Child.static", "raise KeyError(7)")])
    with pytest.raises(KeyError) as caught:
        shapes().Child.static()
    assert traceback.extract_tb(caught.tb)[-1].line == "raise KeyError(7)"
    assert "word = 1" in inspect.getsource(shapes().plain)


def test_a_fix_applies_whole_or_not_at_all_even_across_modules(toy):
    states = toy(
        broken=[edit("plain"), edit("other", module="other", anchor="absent = 1")],
        sound=[edit("Child.static")],
    )
    assert (shapes().plain(), shapes().Child.static()) == ("stock", "fixed")
    assert states() == {"broken": "unrecognised", "sound": "applied"}
    assert "toy.part.other" not in sys.modules


def test_a_later_module_gets_its_share_of_the_fix(toy):
    toy(a=[edit("plain"), edit("other", module="other")])
    assert shapes().plain() == importlib.import_module("toy.part.other").other() == "fixed"


def test_states_that_need_no_change(toy):
    states = toy(
        carried=[edit("plain", code="return word + suffix")],
        repaired=[edit("plain", unless=Marker(Place("toy.part.shapes", "plain"), "word = ..."))],
        waiting=[edit("other", module="other")],
    )
    assert shapes().plain() == "stock"
    assert states() == {"carried": "in-source", "repaired": "fixed-upstream", "waiting": "pending"}
    assert states([])["carried"] == "in-source"


def test_a_wrapper_shadows_only_if_it_drops_the_original(toy):
    module = shapes()
    module.plain = module.decorator(module.plain)
    module.Child.static = functools.wraps(module.Child.static)(lambda: "theirs")
    states = toy(wrapped=[edit("plain")], dropped=[edit("Child.static")])
    assert states() == {"wrapped": "applied", "dropped": "shadowed"}
    assert (module.plain(), module.Child.static()) == ("wrapped fixed", "theirs")


def test_code_swapped_by_someone_else_is_left_alone(toy):
    states = toy(a=[edit("plain")])
    shapes().plain.__code__ = (lambda suffix: "theirs").__code__
    assert states() == {"a": "shadowed"}
    states([])
    assert shapes().plain() == "theirs"


def test_reload_keeps_the_fix(toy):
    toy(a=[edit("plain")])
    assert importlib.reload(shapes()).plain() == "fixed"


def test_source_in_a_zip(toy, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "toy.zip", "w") as archive:
        for name, text in {"__init__": "", "part/__init__": "", "part/shapes": SHAPES}.items():
            archive.writestr(f"toy/{name}.py", text)
    monkeypatch.syspath_prepend(tmp_path / "toy.zip")
    toy(a=[edit("plain")])
    assert "toy.zip" in shapes().__file__
    assert shapes().plain() == "fixed"


class Calling:
    def __init__(self, function):
        self.function = function

    def __call__(self):
        return self.function()


KEPT = {}


def through_a_helper():
    return KEPT["original"]()


def in_a_table(module, original):
    KEPT["original"] = original
    return lambda: through_a_helper()


def on_the_module(module, original):
    module._original = original
    return lambda: sys.modules["toy.part.shapes"]._original()


WRAPPERS = {
    "closure": lambda module, original: lambda: original(),
    "default": lambda module, original: lambda given=original: given(),
    "twice": lambda module, original: (lambda inner: lambda: inner())(lambda: original()),
    "partial": lambda module, original: functools.partial(original, ""),
    "object": lambda module, original: Calling(original),
    "bound method": lambda module, original: Calling(original).__call__,
    "cache": lambda module, original: functools.lru_cache(0)(original),
    "table": in_a_table,
    "attribute": on_the_module,
}


@pytest.mark.parametrize("fixes_first", [True, False])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_that_calls_the_original_gets_the_fix(kind, fixes_first, toy):
    states = toy(a=[edit("plain")]) if fixes_first else None
    module = shapes()
    module.plain = WRAPPERS[kind](module, module.plain)
    states = states or toy(a=[edit("plain")])
    assert (states(), module.plain()) == ({"a": "applied"}, "fixed")
    assert (states([]), module.plain()) == ({"a": "disabled"}, "stock")


def test_a_method_whose_original_is_kept_on_its_class(toy):
    child = shapes().Child
    child._original, child.method = child.method, lambda self: self._original()
    assert toy(a=[edit("Child.method")])() == {"a": "applied"}
    assert child().method() == "wrapped base private fixed"


def test_a_subclass_that_takes_the_name_of_its_base(toy):
    module = shapes()

    class Theirs(module.Child):
        def method(self):
            return super().method()

        static = staticmethod(lambda: "theirs")

    module.Child = Theirs
    states = toy(a=[edit("Child.method")], b=[edit("Child.static")])
    assert states() == {"a": "applied", "b": "shadowed"}
    assert Theirs().method() == "wrapped base private fixed"


def test_a_fix_stands_back_if_one_that_it_needs_is_shadowed(toy):
    module = shapes()
    module.Child.static = lambda: "theirs"
    fixes = [
        Fix("a", "", "", "", [edit("plain")], ("b",)),
        Fix("b", "", "", "", [edit("Child.static")]),
    ]
    state, reason = Live(fixes, None).sync({"a", "b"}, None)["a"]
    assert state.value == "shadowed"
    assert reason.endswith("Child.static, and with it b, which this fix needs")
    assert module.plain() == "stock"


def test_what_was_imported_before_a_reload_follows_the_switch(toy):
    states = toy(a=[edit("plain")])
    old = shapes().plain
    new = importlib.reload(shapes()).plain
    for enabled, word in ((["a"], "fixed"), ([], "stock"), (["a"], "fixed")):
        states(enabled)
        assert (old(), new()) == (word, word)


def test_a_reload_behind_another_finder_is_caught_up_with(toy):
    states = toy(a=[edit("plain")])
    module = shapes()
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
    assert importlib.reload(module).plain() == "stock"
    assert (states(), module.plain()) == ({"a": "applied"}, "fixed")


def test_a_package_without_source_that_joins_the_path_late(toy, tmp_path, monkeypatch):
    late = Edit.of(Replace(Place("late.part.other", "other"), "word = 'stock'", "word = 1"))
    states = toy(early=[edit("plain")], late=[late])
    shapes()
    package = tmp_path / "elsewhere/late/part"
    package.mkdir(parents=True)
    for name in ("__init__", "other"):
        py_compile.compile(tmp_path / f"toy/part/{name}.py", package / f"{name}.pyc")
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")
    importlib.import_module("late.part.other")
    assert states() == {"early": "applied", "late": "unrecognised"}
