"""Process groups and class names in the pickled state, through the installed Megatron."""

import argparse
import importlib
import inspect
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from expectations import at_least
from support import in_job

pytestmark = [pytest.mark.release, pytest.mark.job, pytest.mark.network]

CLASS_NAMES = [
    "torch.optim.adam.Adam",
    "torch.optim.adamw.AdamW",
    "torch.optim.sgd.SGD",
    "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam",
    "apex.optimizers.fused_adam.FusedAdam",
]


def groups_everywhere():
    group = torch.distributed.group.WORLD
    return {
        "any_key": group,
        "deep": {"list": [1, group], "tuple": ({"group": group, "kept": 2},)},
        "args": argparse.Namespace(group=group, lr=0.5),
    }


def describe(loaded, original):
    return {
        "keys": sorted(loaded),
        "deep": repr(loaded["deep"]),
        "args": vars(loaded["args"]),
        "caller_keeps": original == groups_everywhere(),
    }


def groups_through_save():
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor

    seen = []
    for validate in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            metadata, common = groups_everywhere(), groups_everywhere()
            state = {"w": ShardedTensor.from_rank_offsets("w", torch.ones(2)), "common": common}
            dist_checkpointing.save(
                state, folder, content_metadata=metadata, validate_access_integrity=validate
            )
            loaded = dist_checkpointing.load_common_state_dict(folder)
        seen += [describe(loaded["content_metadata"], metadata), describe(loaded["common"], common)]
    return seen


def groups_through_save_common():
    from megatron.core.dist_checkpointing.strategies import common

    state = groups_everywhere()
    with tempfile.TemporaryDirectory() as folder:
        save = getattr(common, "save_common", None)
        (save or common.TorchCommonSaveStrategy("torch", 1).save_common)(state, folder)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return describe(torch.load(Path(folder, "common.pt"), weights_only=True), state)


def save_naming(names, file):
    """Write classes by name, as a machine that has their packages would."""
    classes = [type(n.split(".")[-1], (), {"__module__": n.rpartition(".")[0]}) for n in names]
    modules = {cls.__module__.split(".")[0]: mock.Mock() for cls in classes}
    modules.pop("torch", None)
    modules |= {cls.__module__: argparse.Namespace(**{cls.__name__: cls}) for cls in classes}
    with (
        mock.patch.dict("sys.modules", modules),
        mock.patch("builtins.__import__", importlib.__import__),
    ):
        torch.save({"classes": classes}, file)


def load_naming(names):
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config

    with tempfile.TemporaryDirectory() as folder:
        save_config(CheckpointingConfig("torch_dist"), folder)
        save_naming(names, Path(folder, "common.pt"))
        return dist_checkpointing.load_common_state_dict(folder)["classes"]


def names_of(classes):
    return [c if isinstance(c, str) else f"{c.__module__}.{c.__name__}" for c in classes]


def old_common_state():
    torch.serialization.add_safe_globals([(torch.optim.SGD, "torch.optim.sgd.SGD")])
    allowed = set(torch.serialization.get_safe_globals())
    classes = load_naming(CLASS_NAMES)
    return {
        "names": names_of(classes),
        "real": classes[1] is torch.optim.AdamW,
        "allowlist_unchanged": set(torch.serialization.get_safe_globals()) == allowed,
    }


def strange_common_state():
    return names_of(load_naming(["torch.optim.adamw.AdamW", "torch.optim.rmsprop.RMSprop"]))


def old_legacy_checkpoint():
    if not importlib.util.find_spec("megatron.training"):
        return None
    from megatron.training import checkpointing

    args = argparse.Namespace(non_persistent_global_ckpt_dir=None, non_persistent_ckpt_type=None)
    vars(args).update(ckpt_step=None, finetune=False)
    load = checkpointing._load_base_checkpoint
    options = {"checkpoint": args} if "checkpoint" in inspect.signature(load).parameters else {}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "iter_0000004", "mp_rank_00", "model_optim_rng.pt")
        file.parent.mkdir(parents=True)
        save_naming(CLASS_NAMES, file)
        Path(folder, "latest_checkpointed_iteration.txt").write_text("4")
        return names_of(load(folder, args, rank0=True, **options)[0]["classes"])


@pytest.fixture(scope="module")
def seen(transformer_engine):
    with in_job(__name__, path=[transformer_engine]) as jobs:
        yield jobs


WITHOUT_GROUPS = {
    "keys": ["args", "deep"],
    "deep": "{'list': [1, None], 'tuple': ({'kept': 2},)}",
    "args": {"group": None, "lr": 0.5},
    "caller_keeps": True,
}


def test_no_process_group_reaches_the_checkpoint(seen):
    stock, fixed = seen["groups_through_save"]
    assert "cannot pickle" in stock
    assert fixed == [WITHOUT_GROUPS] * 4


def test_nor_when_the_caller_saves_the_common_state_itself(seen):
    stock, fixed = seen["groups_through_save_common"]
    assert "cannot pickle" in stock
    assert fixed == WITHOUT_GROUPS


def test_optimizer_classes_on_disk_load_before_any_optimizer_exists(seen, release):
    stock, fixed = seen["old_common_state"]
    # Before 0.14.0 stock imports whatever the file names.
    assert ("Weights only load failed" if at_least(release, "0.14.0") else "apex") in stock
    assert fixed == {"names": CLASS_NAMES, "real": True, "allowlist_unchanged": True}


def test_other_classes_are_still_refused(seen):
    assert "ALLOW=torch.optim.rmsprop.RMSprop" in seen["strange_common_state"][1]


def test_megatron_lm_reads_its_legacy_format(seen, release):
    if not at_least(release, "0.17.1"):
        pytest.skip("this wheel has no megatron.training")
    stock, fixed = seen["old_legacy_checkpoint"]
    assert stock.startswith("SystemExit")
    assert fixed == CLASS_NAMES
