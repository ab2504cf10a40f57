"""A small real optimizer with DMuon's interface: one rank owns each matrix, and its momentum.

Between steps the model holds only zeros in a matrix's place. As in DMuon, the getters leave out
buffers and give the other ranks nothing, and the setters skip what they are not given.
"""

import torch
import torch.distributed as dist


class Optimizer(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.model = model
        model.owners = {
            name: number % dist.get_world_size()
            for number, (name, _) in enumerate(model.named_parameters())
        }
        model.owned = {
            name: param.detach().clone()
            for name, param in model.named_parameters()
            if model.owners[name] == dist.get_rank()
        }
        _forget(model)

    @torch.no_grad()
    def step(self):
        for name, param in self.model.named_parameters():
            dist.reduce(param.grad, self.model.owners[name])
            if name in self.model.owned:
                state = self.state.setdefault(name, {"momentum_buffer": torch.zeros_like(param)})
                momentum = state["momentum_buffer"].mul_(0.9).add_(param.grad)
                self.model.owned[name] -= self.param_groups[0]["lr"] * momentum.sign()
        _forget(self.model)


def get_model_state_dict(model, *, rank0_only=True):
    return _from_owners(model.owned, rank0_only)


def set_model_state_dict(model, state):
    for name in model.owned.keys() & state.keys():
        model.owned[name].copy_(state[name])


def get_optimizer_state_dict(model, optimizer, *, rank0_only=True):
    groups = [{"lr": group["lr"]} for group in optimizer.param_groups]
    return {"dedicated": _from_owners(dict(optimizer.state), rank0_only), "param_groups": groups}


def set_optimizer_state_dict(model, optimizer, state):
    optimizer.state.update({n: s for n, s in state["dedicated"].items() if n in model.owned})
    optimizer.param_groups[0].update(state["param_groups"][0])


def train_step(model, optimizer, step):
    model.load_state_dict(get_model_state_dict(model, rank0_only=False), strict=False)
    model.zero_grad()
    model(torch.arange(8) + dist.get_rank(), torch.rand(8, 3)).backward()
    optimizer.param_groups[0]["lr"] *= 0.9
    optimizer.step()


def everything(model, optimizer):
    state = get_optimizer_state_dict(model, optimizer, rank0_only=False)
    tensors = get_model_state_dict(model, rank0_only=False) | dict(model.named_buffers())
    tensors |= {f"{name} momentum": s["momentum_buffer"] for name, s in state["dedicated"].items()}
    return {name: tensor.tolist() for name, tensor in tensors.items()}, state["param_groups"]


def _from_owners(own, rank0_only):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, own)
    merged = {name: value for part in parts for name, value in part.items()}
    return {} if rank0_only and dist.get_rank() else merged


def _forget(model):
    for param in model.parameters():
        param.data.zero_()
