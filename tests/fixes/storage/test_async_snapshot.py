"""Host tensors go on changing while an asynchronous save writes them, on stock and fixed."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from expectations import at_least
from test_saved_folder import new_folder, of_all_ranks

pytestmark = [pytest.mark.release, pytest.mark.job]


def host_tensors_change():
    """The kinds that were saved as they became later, and the sizes that each save copied."""
    import toy
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing import ShardedTensor
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    def state():
        with torch.inference_mode():
            inference = torch.zeros(7)
        tensors = {
            "whole": torch.zeros(1000),
            "shared": torch.zeros(200).share_memory_(),
            "view": torch.zeros(100_000)[5:35],
            "turned": torch.zeros(2, 2).t(),
            "inference": inference,
        }
        rank = dist.get_rank()
        found = {
            k: ShardedTensor.from_rank_offsets(k, t, replica_id=rank) for k, t in tensors.items()
        }
        tensors |= {"object": torch.zeros(1), "common": torch.zeros(1)}
        found["object"] = ShardedObject("object", tensors["object"], (1,), (0,), rank)
        return found | {"common": tensors["common"]}, tensors

    def copied(work):
        sizes = []
        with mock.patch("torch.Tensor.clone", lambda t: sizes.append(t.numel()) or torch.clone(t)):
            return work(), of_all_ranks(sorted(sizes))

    folder, (content, tensors) = new_folder(), state()
    _, synchronous = copied(lambda: dist_checkpointing.save(state()[0], str(folder)))
    request, asynchronous = copied(lambda: toy.begin(folder, content))
    with torch.inference_mode():
        for tensor in tensors.values():
            tensor += 1
    with contextlib.closing(toy.asynchronous_saving()[0](persistent=True)) as queue:
        queue.schedule_async_request(request)
        queue.maybe_finalize_async_calls(blocking=True)
    template = state()[0]
    del template["common"], template["inference"]
    template["inference"] = ShardedTensor.from_rank_offsets(
        "inference", torch.ones(7), replica_id=dist.get_rank()
    )
    loaded = dist_checkpointing.load(template, str(folder))
    changed = sorted(key for key in tensors if loaded[key].any())
    return changed, synchronous, asynchronous, tensors["whole"].is_shared()


def host_tensors_change_under_resiliency():
    """For the releases that have a choice of writer."""
    import toy

    if not (toy.asynchronous_saving()[1] and importlib.util.find_spec("nvidia_resiliency_ext")):
        return None
    from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue

    choice = AsyncCallsQueue, {"async_strategy": "nvrx"}
    with mock.patch.object(toy, "asynchronous_saving", return_value=choice):
        return host_tensors_change()[0]


def test_an_asynchronous_save_holds_the_values_at_the_call(seen, release):
    stock, fixed = seen["host_tensors_change"]
    has_fault = not at_least(release, "0.20.1")
    turned = ["turned"] * at_least(release, "0.15.3")  # Earlier releases copy it.
    assert stock[0] == (["inference", "shared", *turned, "whole"] if has_fault else [])
    assert fixed[0] == []


def test_so_does_one_through_the_older_resiliency_writer(seen, release):
    if release != "0.19.2":
        pytest.skip("only this release is tested with nvidia-resiliency-ext 0.6.0")
    stock = ["inference", "shared", "turned", "whole"]
    assert seen["host_tensors_change_under_resiliency"] == (stock, [])


def test_host_tensors_are_copied_once_and_only_by_the_rank_that_writes_them(seen):
    stock, (_, synchronous, asynchronous, is_moved) = seen["host_tensors_change"]
    assert synchronous == stock[1]
    assert asynchronous == [[4, 7, 30, 200, 1000], []]
    assert not is_moved
