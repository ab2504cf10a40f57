"""Saves and loads that meet other saves, other tools and other ranks, on stock and fixed."""

import json
import os
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expectations import at_least
from support import TESTS

pytestmark = [pytest.mark.release, pytest.mark.job]


def new_folder():
    """The same on every rank, and removed with the launcher's."""
    folder = [tempfile.mkdtemp(dir=os.environ["SCRATCH"])]
    dist.broadcast_object_list(folder)
    return Path(folder[0])


def on_rank_0(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def flip(file):
    content = bytearray(Path(file).read_bytes())
    content[len(content) // 2] ^= 1
    Path(file).write_bytes(content)


def stock_saves_over_ours():
    import toy

    import megatron_ckpt_fix

    folder = new_folder()
    toy.save(folder, toy.OLD)
    megatron_ckpt_fix.revert()
    toy.save(folder, toy.NEW)
    megatron_ckpt_fix.apply()
    return toy.outcome(folder)


def an_older_save_ends_last():
    import toy

    folder, queue = new_folder(), toy.asynchronous_saving()[0](persistent=False)
    request = toy.begin(folder, toy.state(toy.OLD))
    toy.save(folder, toy.NEW)
    queue.schedule_async_request(request)
    queue.maybe_finalize_async_calls(blocking=True)
    return toy.outcome(folder), [name for name in os.listdir(folder) if "staging" in name]


def a_common_file_is_left_over():
    import toy

    folder = new_folder()
    toy.save(folder, toy.NEW)
    if not (folder / "common.pt").exists():
        on_rank_0(lambda: torch.save({"iteration": toy.OLD}, folder / "common.pt"))
    return toy.outcome(folder)


def with_a_manifest():
    import toy

    folder = new_folder()
    if error := toy.error_of(lambda: toy.save(folder, toy.OLD, verify_integrity=True)):
        return error
    toy.save(folder, toy.NEW, "async", verify_integrity=True)
    found = [toy.outcome(folder, verify_integrity=True)]
    toy.save(folder, toy.OLD)
    return [*found, toy.outcome(folder), (folder / "integrity.json").exists()]


def ranks_finish_a_save_together():
    import toy

    folder, replace = new_folder(), os.replace

    def fail(source, target):
        if Path(target) == folder / "__1_0.distcp":
            raise OSError("cut off")
        replace(source, target)

    toy.save(folder, toy.OLD)
    with mock.patch("os.replace", fail):
        error = toy.error_of(lambda: toy.save(folder, toy.NEW))
    return of_all_ranks([bool(error), toy.outcome(folder)])


def ranks_have_their_own_disks():
    import toy

    folder = new_folder()
    with mock.patch("logging.Logger.callHandlers") as logged:
        toy.save(folder / f"node{dist.get_rank()}", toy.NEW)

    def collect():
        for file in (folder / "node1").iterdir():
            shutil.copy(file, folder / "node0")

    on_rank_0(collect)
    warned = any("written in place" in call[0][0].getMessage() for call in logged.call_args_list)
    return toy.outcome(folder / "node0"), warned


def one_rank_meets_damage():
    import toy
    from megatron.core.dist_checkpointing.strategies import fully_parallel
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    folder = new_folder()
    toy.save(folder, toy.NEW)
    on_rank_0(lambda: flip(folder / "__1_0.distcp"))
    wrapped = fully_parallel.FullyParallelLoadStrategyWrapper(
        TorchDistLoadShardedStrategy(), dist.group.WORLD
    )
    parallel = toy.outcome(folder, sharded_strategy=wrapped, validate_access_integrity=False)
    return of_all_ranks(toy.outcome(folder)) + of_all_ranks(parallel)


def a_second_writer_fails():
    import toy
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    folder, real_open = new_folder(), open
    toy.save(folder, toy.OLD)

    def failing_open(path, *args, **kwargs):
        is_main = threading.current_thread() is threading.main_thread()
        if str(path).endswith(".distcp") and not (is_main and os.getpid() == rank_process):
            raise OSError("no space")
        return real_open(path, *args, **kwargs)

    rank_process, strategy = (
        os.getpid(),
        TorchDistSaveShardedStrategy("torch_dist", 1, thread_count=2),
    )
    with mock.patch("builtins.open", failing_open), mock.patch("io.open", failing_open):
        error = toy.error_of(lambda: toy.save(folder, toy.NEW, sharded_strategy=strategy))
    return of_all_ranks(bool(error)), toy.outcome(folder)


def tensors_are_removed():
    import toy
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy

    folder = new_folder()
    spare = ShardedTensor.from_rank_offsets("spare", torch.ones(2), replica_id=dist.get_rank())
    toy.save(folder, toy.NEW, extra={"spare": spare})

    def remove():
        (folder / "spare__0_9.distcp").touch()  # Megatron acts only where such a file is.
        TorchDistLoadShardedStrategy().remove_sharded_tensors(str(folder), "spare")

    on_rank_0(remove)
    return toy.outcome(folder), b"spare" in (folder / ".metadata").read_bytes()


def a_legacy_file_is_damaged():
    import toy

    from megatron_ckpt_fix.selftest.job import Job
    from megatron_ckpt_fix.selftest.scenarios import Scenario

    job = Job(Scenario("test", "fused", tp=2), seed=1)
    job.train_step(1)
    file = str(new_folder() / f"{dist.get_rank()}.pt")
    job.optimizer.save_parameter_state(file)
    flip(file)
    return toy.error_of(lambda: job.optimizer.load_parameter_state(file))


def other_layouts_and_types():
    """Bytes go straight into a target of their size, which must not take them as they lie."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor

    def sharded(tensors):
        replica = dist.get_rank()
        return {
            k: ShardedTensor.from_rank_offsets(k, t, replica_id=replica) for k, t in tensors.items()
        }

    values, buffer, folder = torch.arange(6.0).view(2, 3), torch.zeros(10), str(new_folder())
    turned = values.t().contiguous().t()
    saved = {
        "a": turned,
        "b": values.half(),
        "c": values.clone(),
        "d": values.clone(),
        "e": values.half(),
    }
    targets = {
        "a": 0 * values,
        "b": 0 * values.bfloat16(),
        "c": 0 * turned,
        "d": buffer[2:8].view(2, 3),
        "e": 0 * values,
    }
    dist_checkpointing.save(sharded(saved), folder)
    loaded = dist_checkpointing.load(sharded(targets), folder)
    return [loaded[key].tolist() for key in saved], buffer.tolist()


def the_samples():
    """Written by the first release of each format, with megatron-core 0.16.1."""
    import toy
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor

    found = []
    for name in ("sidecar-v1", "interrupted-v1"):
        folder = new_folder() / name
        on_rank_0(lambda: shutil.copytree(TESTS / "samples" / name, folder))  # noqa: B023
        template = {
            "w": ShardedTensor.from_rank_offsets("w", torch.zeros(3), replica_id=dist.get_rank())
        }
        loaded = {}
        error = toy.error_of(lambda: loaded.update(dist_checkpointing.load(template, str(folder))))  # noqa: B023
        found.append(error or [loaded["iteration"], loaded["w"].tolist()])
    return found


def test_a_sidecar_that_stock_left_behind_raises_no_alarm(seen):
    assert seen["stock_saves_over_ours"] == ("new", "new")


def test_an_older_save_never_overrides_a_newer_one(seen):
    stock, fixed = seen["an_older_save_ends_last"]
    assert stock[0] in ("old", "wrong") and fixed == ["new", []]


def test_a_leftover_common_file_is_ignored(seen, release):
    stock = "wrong" if at_least(release, "0.19.2") else "new"
    assert seen["a_common_file_is_left_over"] == (stock, "new")


def test_the_upstream_manifest_keeps_working(seen, release):
    if not at_least(release, "0.17.1"):
        pytest.skip("this release has none")
    assert seen["with_a_manifest"] == (["new", "old", True], ["new", "old", False])


def test_ranks_finish_an_interrupted_save_together(seen):
    assert seen["ranks_finish_a_save_together"][1] == [[True, "new"]] * 2


def test_folders_that_are_not_shared_are_written_in_place_with_a_warning(seen):
    assert seen["ranks_have_their_own_disks"] == (["new", False], ["new", True])


def test_damage_that_one_rank_reads_is_refused_on_all(seen):
    stock, fixed = seen["one_rank_meets_damage"]
    assert "wrong" in stock
    assert [o.startswith("refused") and "__1_0.distcp is damaged" in o for o in fixed] == [True] * 4


def test_an_error_in_a_second_writer_is_not_lost(seen):
    assert seen["a_second_writer_fails"][1] == [[True, True], "old"]


def test_removing_tensors_keeps_the_sidecar_true(seen):
    if "no attribute 'metadata_path'" in seen["tensors_are_removed"][0]:
        pytest.skip("this release cannot remove tensors with this torch")
    assert seen["tensors_are_removed"] == (["new", False],) * 2


def test_a_damaged_legacy_file_is_refused(seen):
    stock, fixed = seen["a_legacy_file_is_damaged"]
    assert stock is None
    assert fixed.startswith("refused") and "0.pt is damaged" in fixed


def test_tensors_load_into_any_layout_and_type(seen):
    expected = [[[[0, 1, 2], [3, 4, 5]]] * 5, [0, 0, 0, 1, 2, 3, 4, 5, 0, 0]]
    assert seen["other_layouts_and_types"] == (expected, expected)


def test_stored_samples_load(seen):
    stock, fixed = seen["the_samples"]
    assert fixed == [[2, [2.0, 2.5, 3.0]]] * 2
    assert stock[0] == fixed[0] and stock[1].startswith("TypeError")
    assert json.loads((TESTS / "samples/sidecar-v1/ckpt_fix.json").read_text())["version"] == 1
