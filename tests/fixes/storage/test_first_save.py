"""A first save writes its shards in place, and must be as safe as one that stages them."""

import dataclasses
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from test_save_counts import counting
from test_save_side_effects import MISHAPS, error_in, failing, is_fixed
from test_saved_folder import new_folder, of_all_ranks, on_rank_0

from megatron_ckpt_fix.runtime.disk.presence import is_only_begun
from megatron_ckpt_fix.runtime.disk.saves import save_at

pytestmark = [pytest.mark.release, pytest.mark.job]
CONFIG = "megatron.core.dist_checkpointing.serialization.save_config"


def names_in(folder):
    dist.barrier()
    names = sorted(os.listdir(folder))
    dist.barrier()
    return names


def cut_off_before_the_commit():
    """The folder is copied when Megatron has written all that it writes."""
    import toy

    from megatron_ckpt_fix.runtime.storage.save import StagedSave

    folder, copy = new_folder(), new_folder() / "iter_0000002"

    def publish(save, real=StagedSave.publish):
        on_rank_0(lambda: shutil.copytree(folder, copy))
        real(save)

    if not is_fixed():
        return None
    with mock.patch.object(StagedSave, "publish", publish):
        toy.save(folder, toy.NEW)
    on_rank_0((copy / "__7_0.distcp").touch)
    on_rank_0(lambda: [(each / "rank0.pt").touch() for each in (folder, copy)])  # The user's.
    found = [names_in(copy), toy.outcome(copy), is_only_begun(save_at(copy))]
    dist.barrier()
    toy.save(copy, toy.OLD)
    return [*found, toy.outcome(copy), names_in(copy) == names_in(folder)]


def first_saves_fail():
    import toy

    if not is_fixed():  # Stock would hang.
        return None
    folder, found, errors = new_folder(), {}, []
    on_rank_0((folder / "notes.txt").touch)
    for name, mishap in MISHAPS.items():
        for mode in ("sync", "async"):
            with mishap():  # The errors are kept, and with them the saves that have failed.
                errors.append(error_in(lambda: toy.save(folder, toy.NEW, mode)))  # noqa: B023
            found[f"{name} {mode}"] = [all(of_all_ranks(bool(errors[-1]))), names_in(folder)]
    toy.save(folder, toy.OLD)
    toy.save(folder, toy.NEW)
    return found, (folder / "metadata.json").read_text(), toy.outcome(folder)


def a_later_save_is_loaded_too_early():
    import toy

    folder, queue = new_folder(), toy.asynchronous_saving()[0](persistent=False)
    request = toy.begin(folder, toy.state(toy.OLD))
    with mock.patch("logging.Logger.callHandlers") as logged:
        toy.save(folder, toy.NEW)
    loaded = toy.outcome(folder)
    dist.barrier()
    queue.schedule_async_request(request)
    error = toy.error_of(lambda: queue.maybe_finalize_async_calls(blocking=True))
    said = " ".join(call[0][0].getMessage() for call in logged.call_args_list)
    return "do not load it until" in said, loaded, of_all_ranks(error), toy.outcome(folder)


def overtaken_saves_end_badly():
    """What the folder holds for stock, which cannot finish a journal."""
    import toy

    def own_config(_, to):
        Path(to, "metadata.json").write_text("{}")

    def finalise(request, patch):
        queue = toy.asynchronous_saving()[0](persistent=False)
        queue.schedule_async_request(request)
        with patch:
            return error_in(lambda: queue.maybe_finalize_async_calls(blocking=True))

    if not is_fixed():
        return None
    ends = {
        "dropped": lambda request: None,
        "writer fails": lambda request: error_in(request.finalize_fns[0]),  # It has never run.
        "config fails": lambda request: finalise(request, failing("save_config")),
        "own config": lambda request: finalise(request, mock.patch(CONFIG, own_config)),
    }
    found, kept = {}, []
    for name, end in ends.items():
        folder = new_folder()
        request = toy.begin(folder, toy.state(toy.OLD))
        toy.save(folder, toy.NEW)
        if name != "dropped":
            kept.append(request)
        end(request)
        del request
        names = names_in(folder)
        is_whole = ".metadata" in names and "torch_dist" in (folder / "metadata.json").read_text()
        found[name] = is_whole, toy.outcome(folder)
    return found


def with_habits_of_others():
    """torch 2.9 to 2.11 fill in a copy of the index, and a mount may list a folder as it was."""
    import toy
    from torch.distributed.checkpoint.filesystem import _FileSystemWriter

    def finish(writer, metadata, results, real=_FileSystemWriter.finish):
        real(writer, dataclasses.replace(metadata), results)

    def listdir(folder, real=os.listdir):
        return [name for name in real(folder) if not name.startswith("__1_")]

    folder, found = new_folder(), []
    for version in (toy.OLD, toy.NEW):
        with (
            mock.patch.object(_FileSystemWriter, "finish", finish),
            mock.patch("os.listdir", listdir),
        ):
            toy.save(folder, version)
        found += toy.outcome(folder), "ckpt_fix.json" in names_in(folder)
    return found


def a_framework_writes_the_config_itself():
    import toy
    from megatron.core.dist_checkpointing import serialization

    def save_config(config, to, real=serialization.save_config):
        real(config, aside := str(folder.parent))
        shutil.move(f"{aside}/metadata.json", to)

    folder = new_folder() / "checkpoint"
    with mock.patch.object(serialization, "save_config", save_config):
        toy.save(folder, toy.NEW)
    return toy.outcome(folder), "ckpt_fix.json" in names_in(folder)


def shards_have_a_prefix():
    import toy
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    folder = new_folder()
    for version in (toy.OLD, toy.NEW):
        strategy = TorchDistSaveShardedStrategy("torch_dist", 1, True, 2, separation_hint="w1")
        with counting() as seen:
            toy.save(folder, version, "async", sharded_strategy=strategy)
    renamed = sorted(name for name in seen["renamed"] if name.endswith(".distcp"))
    return toy.outcome(folder), of_all_ranks(renamed)


def test_it_is_refused_until_its_commit_and_the_next_save_clears_it(seen):
    names, outcome, is_begun, *afterwards = seen["cut_off_before_the_commit"][1]
    assert {".metadata", "__0_0.distcp", "__1_0.distcp"} <= set(names)
    assert not {"metadata.json", "ckpt_ancestry.json"} & set(names)
    assert outcome.startswith("refused") and "is an unfinished save" in outcome
    assert is_begun and afterwards == ["old", True]


def test_one_that_fails_leaves_only_the_users_files(seen):
    found, config, outcome = seen["first_saves_fail"][1]
    assert found == dict.fromkeys(found, [True, ["notes.txt"]])  # noqa: RUF024
    assert len(found) == 10 and "torch_dist" in config and outcome == "new"


def test_writing_into_a_later_save_is_never_silent(seen):
    is_warned, loaded, errors, outcome = seen["a_later_save_is_loaded_too_early"][1]
    assert (is_warned, loaded) == (True, "new")
    assert all("may hold files of both" in error for error in errors)
    assert outcome.startswith("refused")


def test_a_later_save_is_moved_into_place_however_the_first_one_ends(seen):
    found = seen["overtaken_saves_end_badly"][1]
    assert len(found) == 4 and found == dict.fromkeys(found, [True, "new"])  # noqa: RUF024


def test_a_copied_index_and_a_stale_listing_cost_nothing(seen):
    assert seen["with_habits_of_others"][1] == ["old", True, "new", True]


def test_a_config_that_is_written_in_place_is_taken_up(seen):
    assert seen["a_framework_writes_the_config_itself"] == (["new", False], ["new", True])


def test_each_rank_moves_its_shards_with_a_prefix_too(seen):
    outcome, renamed = seen["shards_have_a_prefix"][1]
    assert outcome == "new"
    assert renamed == [[f"__{rank}_0.distcp", f"w1__{rank}_1.distcp"] for rank in (0, 1)]
