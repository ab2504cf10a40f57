"""Each parameter's training state as a whole tensor, under a name that no layout changes.

It knows from the names how a GPT is cut up, and uses neither a sharded state dict nor a map.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy
import torch

EMBEDDING = "embedding.word_embeddings.weight"
_BY_ROWS = re.compile(r"linear_qkv|linear_fc1|word_embeddings|output_layer")
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight")
_NOT_SETTINGS = "params", "step", "is_expert_parallel", "cpu_optimizer_cls", "gpu_optimizer_cls"


class Piece(NamedTuple):
    """The elements that a rank has, and their places in the whole tensor of that shape."""

    shape: tuple[int, ...]
    places: numpy.ndarray
    bits: numpy.ndarray


def of_this_rank(job):
    """Pairs of a name and a `Piece`, or of a name and a plain value."""
    parts = getattr(job.optimizer, "chained_optimizers", [job.optimizer])
    found = [("loss scale", float(job.optimizer.get_loss_scale()))]
    for name, param in _named_parameters(job):
        shape, places = _places(name, param, job.gpt.config)
        found.append((f"{name}: weight", Piece(shape, places, _bits(param))))
        for part in parts:
            if param not in getattr(part, "model_param_group_index_map", ()):
                continue
            own = part._get_model_param_range_map(param)["param"]
            states = part._get_main_param_and_optimizer_states(param)
            for state in ("param", "exp_avg", "exp_avg_sq"):
                piece = Piece(shape, places[own.start : own.end], _bits(states[state]))
                found.append((f"{name}: {state}", piece))
            number, position = part.model_param_group_index_map[param]
            group = part.optimizer.param_groups[number]
            found += [(f"{name}: {k}", v) for k, v in group.items() if k not in _NOT_SETTINGS]
            found.append((f"{name}: step", _step(part.optimizer, group, group["params"][position])))
    return found


def assemble(ranks):
    """Takes what each rank has found. Their pieces must fill each tensor, and agree."""
    gathered = defaultdict(list)
    for name, value in (each for rank in ranks for each in rank):
        gathered[name].append(value)
    return {name: _whole(name, values) for name, values in gathered.items()}


def differences(saved, loaded, rows):
    """Of a vocabulary, `rows` have come through every layout. Those after them must be zeros."""
    names = []
    for name in saved.keys() | loaded.keys():
        before, after = saved.get(name), loaded.get(name)
        if isinstance(after, numpy.ndarray) and name.startswith((EMBEDDING, "output_layer")):
            is_equal = numpy.array_equal(before[:rows], after[:rows]) and not after[rows:].any()
        else:
            is_equal = numpy.array_equal(before, after)
        names += [name] * (not is_equal)
    return sorted(names)


def _named_parameters(job):
    for gpt in job.chunks:
        for name, param in gpt.named_parameters():
            words = name.split(".")
            if words[1] == "layers":
                layer = gpt.decoder.layers[int(words[2])]
                words[2] = str(layer.layer_number)
                if "local_experts" in words:
                    words[6] = str(layer.mlp.local_expert_indices[int(words[6])])
            is_tied = job.scenario.tied and words[0] == "output_layer"
            if is_tied and job.scenario.offload == 0.5:
                continue  # The host may update one copy and the device the other, in other bits.
            yield EMBEDDING if is_tied else ".".join(words), param


def _places(name, param, config):
    from megatron.core import parallel_state

    group = parallel_state.get_tensor_model_parallel_group()
    if "local_experts" in name:
        group = parallel_state.get_expert_tensor_parallel_group()
    shape, axis = list(param.shape), int(bool(_BY_COLUMNS.search(name)))
    if not (axis or _BY_ROWS.search(name)):
        return tuple(shape), numpy.arange(param.numel())
    shape[axis] *= group.size()
    whole = numpy.arange(param.numel() * group.size()).reshape(shape)
    halves = numpy.split(whole, 2 if config.gated_linear_unit and "linear_fc1" in name else 1)
    own = [numpy.split(half, group.size(), axis)[group.rank()] for half in halves]
    return tuple(shape), numpy.concatenate(own).ravel()


def _bits(tensor):
    whole_numbers = {2: torch.int16, 4: torch.int32}[tensor.element_size()]
    return tensor.detach().clone().view(whole_numbers).numpy().ravel()


def _step(optimizer, group, param):
    """The count that the next update will use, which an offloading optimizer leaves to others."""
    if hasattr(optimizer, "sub_optimizers"):
        param = optimizer.param_to_inner_param[param]
        ((optimizer, group),) = (
            (sub, each)
            for sub in optimizer.sub_optimizers
            for each in sub.param_groups
            if any(param is other for other in each["params"])
        )
    is_torchs = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW)
    return int((optimizer.state[param] if is_torchs else group).get("step", 0))


def _whole(name, values):
    first = values[0]
    if not isinstance(first, Piece):
        assert all(value == first for value in values), f"the ranks differ in {name}: {values}"
        return first
    whole = numpy.zeros(first.shape, first.bits.dtype)
    for piece in values:
        whole.flat[piece.places] = piece.bits
    assert len(numpy.unique(numpy.concatenate([p.places for p in values]))) == whole.size, name
    agree = all(numpy.array_equal(whole.flat[piece.places], piece.bits) for piece in values)
    assert agree, f"the ranks differ in {name}"
    return whole
