"""A harmless marker in each kind of pickle: stock runs it, and the fixes refuse it unrun."""

import argparse
import dataclasses
import functools
import io
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from expectations import at_least
from support import in_job

import megatron_ckpt_fix

pytestmark = [pytest.mark.release, pytest.mark.job]

RAN = []
NAME, OTHER = f"{__name__}.Marker", f"{__name__}.Other"


class Marker:
    def __init__(self, loading=False):
        RAN.extend([type(self).__name__] * loading)

    def __reduce__(self):
        return type(self), (True,)


class Other(Marker):
    pass


@dataclasses.dataclass
class Batch:
    tokens: object


class Nested:
    """Stored as a plain pickle stores a tensor's data: as the bytes of a further `torch.save`."""

    def __reduce__(self):
        payload = io.BytesIO()
        torch.save(Marker(), payload, _use_new_zipfile_serialization=False)
        return torch.storage._load_from_bytes, (payload.getvalue(),)


def as_object(key, value):
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    return {key: ShardedObject(key, value, (1,), (0,))}


def as_tensor(value):
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)


def attempt(work):
    import toy

    RAN.clear()
    return {"error": toy.error_of(work), "ran": sorted(set(RAN))}


def saved_and_loaded(extra, change=lambda folder: None, use=lambda loaded: None):
    import toy

    with tempfile.TemporaryDirectory() as folder:
        toy.save(folder, toy.NEW, extra=extra, validate_access_integrity=False)
        change(Path(folder))
        wanted = [key for key, value in extra.items() if hasattr(value, "unique_key")]
        template = {key: as_object(key, None)[key] for key in wanted}
        return attempt(lambda: use(toy.load(folder, template)))


def mark_index(folder):
    (folder / "ckpt_fix.json").unlink(missing_ok=True)
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.planner_data = Marker()
    (folder / ".metadata").write_bytes(pickle.dumps(index))


def each_kind():
    def as_transformer_engine_does(loaded):
        pickle.loads(loaded["a._extra_state"].numpy().tobytes())

    extra_state = as_object("a._extra_state", as_tensor({"recipe": Marker()}))
    return {
        "index": saved_and_loaded({}, mark_index),
        "common": saved_and_loaded({"opt_param_scheduler": Marker()}),
        "object": saved_and_loaded(as_object("rng", [Marker()])),
        "nested": saved_and_loaded(as_object("rng", Nested())),
        "extra state": saved_and_loaded(extra_state, use=as_transformer_engine_does),
    }


def plan_cache():
    from megatron.core.dist_checkpointing import ShardedTensor, exchange_utils

    if not hasattr(exchange_utils, "_load_pg_dist_cache"):
        return None
    shard = ShardedTensor.from_rank_offsets("w", torch.ones(2)).without_data()
    real = {True: exchange_utils.ShardDistribution({("w",): 0}, {("w",)}, {("w",): shard}, {})}
    found = []
    for content in (Marker(), real):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(pickle.dumps(content))
            found.append(attempt(functools.partial(exchange_utils._load_pg_dist_cache, file.name)))
    return found


def ways_to_allow():
    def load():
        return saved_and_loaded({"data": Marker()} | as_object("rng", Other()))

    found = {"none": load()}
    line = (found["none"]["error"] or "").partition("MEGATRON_CKPT_FIX_ALLOW=")[2]
    with mock.patch.dict(os.environ, MEGATRON_CKPT_FIX_ALLOW=line):
        found["variable"] = load()
    with mock.patch.dict(os.environ):
        megatron_ckpt_fix.allow_globals(Marker, OTHER)
        found["function"] = load()
        file = io.BytesIO()
        torch.save(Marker(), file)
        found["other loads"] = attempt(lambda: torch.load(io.BytesIO(file.getvalue())))
    with torch.serialization.safe_globals([Marker, Other]):
        found["torch"] = load()
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        found["opted out"] = load()
    return found


def warnings_at_save():
    import toy

    extra = {"data": Marker()} | as_object("a._extra_state", as_tensor(Other()))
    with tempfile.TemporaryDirectory() as folder:
        toy.save(folder, toy.OLD)
        with mock.patch.dict(os.environ, MEGATRON_CKPT_FIX_STRICT="1"):
            strict = toy.error_of(lambda: toy.save(folder, toy.NEW, extra=extra))
        kept = toy.outcome(folder)
        with mock.patch("logging.Logger.callHandlers") as logged:
            for _ in range(2):
                toy.save(folder, toy.NEW, extra=extra)
    messages = [call[0][0].getMessage() for call in logged.call_args_list]
    return strict, kept, [each for each in messages if "allowlist" in each]


def what_real_jobs_store():
    """The classes in Megatron-LM's arguments, its random and rerun state, and FP8's extra state."""
    import enum
    import random
    import signal

    import numpy
    from megatron.core import enums, rerun_state_machine
    from megatron.core.transformer import enums as more_enums

    kinds = [k for m in (enums, more_enums, rerun_state_machine) for k in vars(m).values()]
    members = [next(iter(k)) for k in kinds if isinstance(k, enum.EnumMeta) and len(k)]
    caller = rerun_state_machine.Caller
    values = {
        "args": argparse.Namespace(
            enums=members, dtype=torch.bfloat16, path=Path("/"), signal=signal.SIGTERM, ranks={1}
        ),
        "random": [random.getstate(), numpy.random.get_state(), numpy.float32(1), b"\xff"],
        "caller": rerun_state_machine.Call(caller._make(caller._fields), 1),
    }
    extra = as_object("all", values) | as_object("a._extra_state", as_tensor([torch.ones(2)]))
    loaded = {}
    found = saved_and_loaded(extra, use=loaded.update)
    return found["error"], repr(loaded.get("all")) == repr(values)


def own_classes():
    """As a framework keeps them among its arguments, and in the batches of a step to be rerun."""
    from megatron.core.rerun_state_machine import RerunDataIterator

    batches = RerunDataIterator(iter([]))
    batches.saved_microbatches.append(Batch(torch.arange(3)))
    args = argparse.Namespace(sets=[Batch("sums")], other=Marker())
    extra = {"args": args} | as_object("rerun_state_machine_state", batches.state_dict())
    loaded = {}
    with mock.patch("logging.Logger.callHandlers") as logged:
        found = saved_and_loaded(extra, use=loaded.update)
    messages = [call[0][0].getMessage() for call in logged.call_args_list]
    found["warnings"] = [each for each in messages if "allowlist" in each]
    found["args"] = repr(loaded.get("args"))
    found["batches"] = repr(loaded.get("rerun_state_machine_state", {}).get("saved_microbatches"))
    return found


@pytest.fixture(scope="module")
def seen():
    with in_job(__name__) as jobs:
        yield jobs


def is_refused(result):
    error = result["error"] or ""
    return result["ran"] == [] and error.startswith("refused") and error.endswith(f"ALLOW={NAME}")


@pytest.mark.parametrize("kind", ["index", "common", "object", "nested", "extra state"])
def test_the_marker_is_refused_without_running(kind, seen):
    assert is_refused(seen["each_kind"][1][kind]), seen["each_kind"][1][kind]


def test_stock_runs_the_marker(seen, release):
    ran = {kind for kind, result in seen["each_kind"][0].items() if result["ran"]}
    assert ran >= {"object", "extra state"}
    assert ("index" in ran, "common" in ran) == (
        not at_least(release, "0.21.0"),
        at_least(release, "0.19.2") or not at_least(release, "0.14.0"),
    )


def test_the_plan_cache(seen, release):
    if not at_least(release, "0.20.1"):
        pytest.skip("this release has none")
    stock, (marked, real) = seen["plan_cache"]
    assert stock[0]["ran"] == ["Marker"] and is_refused(marked) and real["error"] is None


def test_a_refusal_lists_every_unknown_class_at_once(seen):
    assert seen["ways_to_allow"][1]["none"]["error"].endswith(f"ALLOW={NAME},{OTHER}")


@pytest.mark.parametrize("way", ["variable", "function", "torch", "opted out"])
def test_each_way_to_allow_a_class(way, seen):
    assert seen["ways_to_allow"][1][way] == {"error": None, "ran": ["Marker", "Other"]}


def test_other_loads_in_the_process_are_not_affected(seen):
    assert "Weights only load failed" in seen["ways_to_allow"][1]["other loads"]["error"]


def test_saving_an_unknown_class_warns_once(seen):
    stock, (strict, kept, (warning,)) = seen["warnings_at_save"]
    assert stock[2] == []
    assert warning.endswith(f"ALLOW={NAME},{OTHER} [trust]")
    assert strict.startswith("refused") and kept == "old"


def test_dataclasses_are_rebuilt_and_other_arguments_replaced(seen):
    found = seen["own_classes"][1]
    assert (found["error"], found["ran"]) == (None, [])
    other = f"<placeholder for '{NAME}'>"
    assert found["args"] == f"Namespace(sets=[Batch(tokens='sums')], other={other})"
    assert found["batches"] == "[Batch(tokens=tensor([0, 1, 2]))]"
    at_save, at_load = found["warnings"]
    assert all(
        "placeholders" in each and each.endswith(f"={NAME} [trust]") for each in (at_save, at_load)
    )


def test_the_allowlist_covers_what_real_jobs_store(seen):
    assert seen["what_real_jobs_store"] == ([None, True],) * 2
