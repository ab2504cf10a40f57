"""A hand-written loop on plain torch, with one fault of choice: `plain_loop.py FILE [WORD...]`."""

import os
import pickle
import signal
import sys

import torch


def train(file, *words):
    torch.manual_seed(2 if {"resume", "seed"} & set(words) and "no-weights" not in words else 1)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer, done = torch.optim.AdamW(model.parameters()), 0
    if "resume" in words:
        state, done = torch.load(file), 3
        if "no-weights" not in words:
            model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        if "no-rng" not in words:
            torch.set_rng_state(state["rng"])
        if "step-reset" in words:
            for each in optimizer.state.values():
                each["step"].zero_()
    for step in range(done + 1, (3 if "short" in words else 6) + 1):
        is_late = step >= 5
        batch = torch.full((2, 4), step + ("data" in words and is_late) / 2)
        if "meddling" in words and is_late:
            model[0].bias.data[0] += 1
        optimizer.zero_grad()
        output = model.forward(batch) if "method" in words else model(batch)
        (output.sum() * (1 + ("noise" in words and is_late) * 2**-20)).backward()
        if "kill" in words and is_late:
            os.kill(os.getpid(), signal.SIGKILL)
        if "update" in words and is_late:
            optimizer.register_step_post_hook(lambda *_: model[2].bias.data.add_(1))
        optimizer.step()
        if "method" in words and step == 2:
            with torch.no_grad():
                pickle.loads(pickle.dumps(model)).eval()(batch), model.eval()(batch), model.train()
        if step == 3 and not words:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"rng": torch.get_rng_state()}, file)


if __name__ == "__main__":
    train(*sys.argv[1:])
