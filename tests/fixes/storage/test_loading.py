"""Loads that meet a framework's patches, other formats, callers' handlers and a concurrent save."""

import concurrent.futures
import copy
import fractions
import functools
import itertools
import os
import pickle
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megatron_ckpt_fix import CheckpointFixError, apply, revert, status

pytestmark = [pytest.mark.release, pytest.mark.job]
WAY_OUT = "MEGATRON_CKPT_FIX_DISABLE="
_on_open = []


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_rank_0(work):
    dist.barrier()
    return of_all_ranks(work() if dist.get_rank() == 0 else None)[0]


def new_folder():
    return Path(on_rank_0(lambda: tempfile.mkdtemp(dir=os.environ["SCRATCH"])))


def saved(version, by_stock=False):
    import toy

    folder = new_folder() / "saved"
    if by_stock:
        revert()
    toy.save(folder, version)
    apply()
    return folder


def copied(folder):
    copy = new_folder() / "copy"
    on_rank_0(lambda: shutil.copytree(folder, copy))
    return copy


def flip(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def sharded(key, tensor):
    from megatron.core.dist_checkpointing import ShardedTensor

    return ShardedTensor.from_rank_offsets(key, tensor, replica_id=dist.get_rank())


def an_overlong_filler():
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies import torch as strategy

    def state(values):
        at = (4 * dist.get_rank(),)
        return {"w": ShardedTensor("w", values, values.dtype, (4,), (6,), at, None)}

    folder = str(new_folder())
    with (
        mock.patch.object(dcp.default_planner, "_validate_global_plan", lambda *_: []),
        mock.patch.object(strategy, "validate_global_plan", lambda *_: [], create=True),
    ):
        dist_checkpointing.save(state(torch.arange(4.0) + 4 * dist.get_rank()), folder)
    on_rank_0(lambda: Path(folder, "ckpt_fix.json").unlink(missing_ok=True))
    return dist_checkpointing.load({"w": sharded("w", torch.zeros(6))}, folder)["w"].tolist()


def another_format():
    """As Megatron-Bridge reads `fsdp_dtensor`."""
    from megatron.core.dist_checkpointing.strategies.torch import _get_filesystem_reader

    folder, state = new_folder(), {"third": None}
    reader = _get_filesystem_reader(folder)
    with pytest.raises(FileNotFoundError):
        reader.read_metadata()
    dcp.save({"third": fractions.Fraction(1, 3)}, checkpoint_id=folder)
    on_rank_0(lambda: (folder / "metadata.json").write_text('{"step": 3}'))
    dcp.load(state, storage_reader=_get_filesystem_reader(folder))
    return type(reader).__name__, str(state["third"])


def what_callers_catch():
    import toy

    def caught(folder):
        with pytest.raises(BaseException) as found:
            toy.load(folder)
        error = pickle.loads(pickle.dumps(found.value))
        if isinstance(error, dcp.CheckpointException):
            assert all(isinstance(each, Exception) for each, _ in error.failures.values())
        return [kind.__name__ for kind in type(error).__mro__], str(error)

    def without(name, content=None):
        file = copied(whole) / name
        on_rank_0(lambda: file.write_bytes(content) if content else file.unlink())
        return caught(file.parent)

    whole = saved(toy.NEW)
    found = {
        "empty": caught(new_folder()),
        "unfinished": without("metadata.json"),
        "garbled": without("metadata.json", b"{"),
        "no index": without(".metadata"),
    }
    if status()["checkpoint-read-unchecked"] != "disabled":  # Stock may fail on one rank alone.
        found["no shard"] = without("__1_0.distcp")
        found["nested"] = without("ckpt_fix.json", b"[" * 100_000)
    return of_all_ranks(found)


def a_threaded_patch():
    """As ms-swift's: it deals the items out to threads, and drops their errors."""
    import toy
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    original, served = dcp.FileSystemReader.read_data, []

    @functools.wraps(original)
    def read_data(reader, plan, planner):
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            for item in plan.items:
                (part := copy.copy(plan)).items = [item]
                served.append(item.dest_index.fqn)
                pool.submit(original, reader, part, planner)
        (done := torch.futures.Future()).set_result(None)
        return done

    def odd(value):
        return {"odd": ShardedObject("odd", value, (2,), (dist.get_rank(),))}

    whole, untrusted = saved(toy.NEW), new_folder()
    toy.save(untrusted, toy.NEW, extra=odd(fractions.Fraction(1, 3)))
    damaged = copied(whole)
    on_rank_0(lambda: flip(damaged / "__1_0.distcp"))
    with mock.patch.object(dcp.FileSystemReader, "read_data", read_data):
        found = [toy.outcome(whole), sorted(set(served) - {"common_state/shard_0_1"})]
        return [*found, toy.outcome(damaged), toy.error_of(lambda: toy.load(untrusted, odd(None)))]


def patches_of_single_steps():
    import toy

    folder, found = saved(toy.NEW), {}
    for owner, name in (
        (dcp.FileSystemReader, "read_metadata"),
        (dcp.FileSystemReader, "_slice_file"),
        (dcp.DefaultLoadPlanner, "load_bytes"),
        (dcp.DefaultLoadPlanner, "commit_tensor"),
    ):
        with mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
            found[name] = toy.outcome(folder), spy.called
    return found


def common_state_in_the_old_format():
    import toy

    folder = saved(toy.NEW, by_stock=True)
    if (file := folder / "common.pt").exists():
        on_rank_0(lambda: torch.save(torch.load(file), file, _use_new_zipfile_serialization=False))
    return toy.outcome(folder)


def _audit(event, arguments):
    if event == "open" and _on_open:
        _on_open[0](str(arguments[0]))


def outcomes_when(old, disturb, **options):
    """Rank 1 is disturbed before each file that it opens, in turn. Rank 0 may be far ahead."""
    import toy

    def outcome_at(moment):
        folder, opened = copied(old), itertools.count()

        def on_open(path):
            if dist.get_rank() == 1 and path.startswith(str(folder)) and next(opened) == moment:
                _on_open.clear()
                disturb(folder)

        _on_open[:] = [on_open]
        outcome = toy.outcome(folder, **options)
        is_past_the_end = of_all_ranks(bool(_on_open))[1]
        _on_open.clear()
        # Rank 0 may come and go while the files are half replaced, and see no change itself.
        is_noticed = "changed while" in outcome or "from another save" in outcome
        words = of_all_ranks("changed" if is_noticed else outcome)
        return None if is_past_the_end else " ".join(words)

    sys.addaudithook(_audit)
    return sorted(set(itertools.takewhile(bool, map(outcome_at, itertools.count()))))


def overwritten(by_stock, **options):
    import toy

    old, new = saved(toy.OLD, by_stock), saved(toy.NEW, by_stock)

    def overwrite(folder):
        for file in new.iterdir():
            os.replace(shutil.copy(file, folder.with_name("next")), folder / file.name)

    return outcomes_when(old, overwrite, **options)


def ours_is_overwritten():
    return overwritten(False, strict="log_all")


def stocks_is_overwritten():
    return overwritten(True)


def files_are_touched():
    import toy

    return outcomes_when(saved(toy.OLD), lambda folder: [*map(Path.touch, folder.iterdir())])


def a_step_between_the_common_state_and_the_tensors():
    """Stock's save in place has reached one shard. Or a `latest` link has moved."""
    import toy
    from megatron.core.dist_checkpointing import serialization

    def outcome(folder, step):
        original = serialization.extract_sharded_base

        def extract(*arguments):
            on_rank_0(step)
            return original(*arguments)

        with mock.patch.object(serialization, "extract_sharded_base", extract):
            return of_all_ranks(toy.outcome(folder))

    def relink():
        link.unlink()
        link.symlink_to(new)

    old, new, link = saved(toy.OLD, True), saved(toy.NEW, True), new_folder() / "latest"
    on_rank_0(lambda: link.symlink_to(old))
    found = outcome(link, relink)
    return found + outcome(old, lambda: shutil.copy(new / "__1_0.distcp", old))


@pytest.mark.usefixtures("reshardable_formats")
def test_a_filler_past_the_end_is_saved_and_loaded(seen):
    assert seen["an_overlong_filler"] == ([0, 1, 2, 3, 4, 5],) * 2


def test_other_formats_get_stocks_reader(seen):
    assert seen["another_format"] == (["FileSystemReader", "1/3"],) * 2


def test_a_refusal_has_stocks_types_on_every_rank(seen):
    for stock, fixed in zip(*seen["what_callers_catch"], strict=True):
        for case, (kinds, _) in stock.items():
            assert set(kinds) <= set(fixed[case][0]), case
        assert fixed["empty"][0] == stock["empty"][0]
        assert fixed["empty"][1].endswith(" is not a distributed checkpoint")
        assert " is not a distributed checkpoint" in fixed["unfinished"][1]
        assert "NotImplementedError" in fixed["unfinished"][0]
        assert "CheckpointException" in fixed["no shard"][0]
        assert "FileNotFoundError" not in fixed["no shard"][0]  # It might mean "start afresh".
        assert "ckpt_fix.json is damaged" in fixed["nested"][1]


def test_a_refusal_says_how_to_get_stock_back(seen):
    for found in seen["what_callers_catch"][1]:
        for case in found.keys() - {"empty"}:
            kinds, text = found[case]
            assert CheckpointFixError.__name__ in kinds and text.count(WAY_OUT) == 1, text


def test_a_frameworks_reader_runs_behind_the_checks(seen):
    stock, fixed = seen["a_threaded_patch"]
    assert stock[:2] == fixed[:2] == ["new", ["random/shard_0_2", "w0", "w1", "w2", "w3"]]
    assert fixed[2].startswith("refused") and "__1_0.distcp is damaged" in fixed[2]
    assert stock[3] is None and "fractions.Fraction" in fixed[3]


def test_patches_of_the_reader_and_the_planner_keep_running(seen):
    stock, fixed = seen["patches_of_single_steps"]
    assert stock == fixed and list(fixed.values()) == [["new", True]] * 4


def test_a_common_file_that_is_no_zip_loads(seen):
    assert seen["common_state_in_the_old_format"] == ("new", "new")


@pytest.mark.parametrize("case", ["ours_is_overwritten", "stocks_is_overwritten"])
@pytest.mark.sample(case=["ours_is_overwritten"])
def test_all_ranks_read_one_save_or_say_that_it_changed(case, seen):
    stock, fixed = seen[case]
    assert "wrong" in str(stock) or "old new" in stock
    assert "changed changed" in fixed and set(fixed) <= {"changed changed", "old old", "new new"}


def test_touching_the_files_is_no_change(seen):
    assert seen["files_are_touched"] == (["old old"],) * 2


def test_a_moved_link_and_a_single_new_shard_are_noticed(seen):
    stock, fixed = seen["a_step_between_the_common_state_and_the_tensors"]
    assert "wrong" in stock[:2] and "wrong" in stock[2:]
    assert ["changed while it was being loaded" in each for each in fixed] == [True] * 4
