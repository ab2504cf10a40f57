"""The state of torch's own Adam, which counts steps for each parameter."""

import torch


def allocate_native_adam_state(optimizer: torch.optim.Optimizer) -> None:
    """Create the zeros that Adam's first step would create. Other optimizers are left alone."""
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW):
        return
    for group in optimizer.param_groups:
        step_on_device = group["fused"] or group["capturable"]
        moments = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        for param in group["params"]:
            if not (state := optimizer.state[param]):
                device = param.device if step_on_device else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state.update({name: torch.zeros_like(param) for name in moments})


def drop_step_from_groups(optimizer: torch.optim.Optimizer) -> None:
    """It was there only to go through the checkpoint. Offload has copied it to inner groups."""
    for each in (optimizer, *getattr(optimizer, "sub_optimizers", ())):
        for group in each.param_groups:
            group.pop("step", None)
