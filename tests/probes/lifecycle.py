"""Takes every fix through one order of events in a fresh interpreter, and prints what it saw."""

import ast
import importlib
import inspect
import json
import logging
import operator
import os
import sys
import textwrap

warnings = []


class Collect(logging.Handler):
    def emit(self, record):
        warnings.append(record.getMessage())


logging.getLogger("megatron_ckpt_fix").addHandler(Collect())


def import_megatron():
    importlib.import_module("megatron.core.optimizer")
    for module in {module for places in json.loads(sys.argv[2]).values() for module, _ in places}:
        importlib.import_module(module)


def lookup(place):
    return operator.attrgetter(place[1])(sys.modules[place[0]])


def codes(places):
    return {fix: [inspect.unwrap(lookup(p)).__code__ for p in ps] for fix, ps in places.items()}


def same(first, second):
    return {fix: list(map(operator.is_, first[fix], second[fix])) for fix in first}


def trees(places):
    def tree(place):
        return ast.dump(ast.parse(textwrap.dedent(inspect.getsource(lookup(place)))))

    return {fix: list(map(tree, ps)) for fix, ps in places.items()}


def in_memory(places):
    found = codes(places)
    return {fix: ["in memory" in c.co_filename for c in found[fix]] for fix in found}


def before(places):
    import megatron_ckpt_fix as plugin

    seen = {"early": plugin.status()}
    import_megatron()
    seen |= {"in_memory": in_memory(places), "warned_at_import": list(warnings)}
    seen |= {"status": plugin.status(), "warnings": warnings}
    if "--trees" in sys.argv:
        seen["trees"] = trees(places)
    return seen


def after(places):
    import_megatron()
    aliases = {fix: [lookup(p) for p in ps] for fix, ps in places.items()}
    names = {m: set(vars(sys.modules[m])) for ps in places.values() for m, _ in ps}
    stock = codes(places)
    import megatron_ckpt_fix as plugin

    ours = codes(places)
    seen = {"status": plugin.status(), "still_stock": same(stock, ours), "trees": trees(places)}
    via_alias = {fix: [inspect.unwrap(f).__code__ for f in fs] for fix, fs in aliases.items()}
    seen["alias"] = same(via_alias, ours)
    plugin.apply()
    seen["twice"] = same(ours, codes(places))
    plugin.revert()
    seen |= {"reverted": same(stock, codes(places)), "reverted_status": plugin.status()}
    seen["names_left"] = [n for m in names for n in vars(sys.modules[m]).keys() - names[m]]
    plugin.apply()
    seen["again"] = plugin.status()
    seen["shadowed"] = {fix: shadow(plugin, fix, ps[-1]) for fix, ps in places.items() if ps}
    return seen


def shadow(plugin, fix, place):
    """Replace a function first before, then after the fixes are applied."""
    from megatron.core.dist_checkpointing.utils import extract_nonpersistent

    *outer, name = place[1].split(".")
    owner = lookup((place[0], outer[0])) if outer else sys.modules[place[0]]
    original = vars(owner)[name]

    def replacement():
        return "theirs"

    plugin.revert()
    setattr(owner, name, replacement)
    plugin.apply()
    seen = {"early": plugin.status()[fix], "left_alone": lookup(place)() == "theirs"}
    setattr(owner, name, original)
    plugin.apply()
    seen["restored"] = plugin.status()[fix]

    setattr(owner, name, replacement)
    os.environ["MEGATRON_CKPT_FIX_STRICT"] = "1"
    try:
        extract_nonpersistent({})  # As every save and load does.
    except plugin.CheckpointFixError as error:
        seen["strict"] = str(error)
    seen["late"] = plugin.status()[fix]
    del os.environ["MEGATRON_CKPT_FIX_STRICT"]
    setattr(owner, name, original)
    seen["warnings"] = sum(f"fix {fix} is shadowed" in warning for warning in warnings)
    return seen


print(json.dumps({"before": before, "after": after}[sys.argv[1]](json.loads(sys.argv[2]))))
