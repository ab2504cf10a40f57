"""An optimizer without parameters. It still has a loss scale, and the chain's first sets it."""

from typing import Any

from .chains import STUB, State, parts_in


def stub_state(stub: Any) -> State:
    """Never empty, since a load drops the empty dicts of its template."""
    scaler = getattr(stub, "grad_scaler", None)
    return {STUB: True, **({"grad_scaler": scaler.state_dict()} if scaler else {})}


def load_stub_state(stub: Any, state: State) -> None:
    """On a stage that trains nothing, `state` may be another stage's whole chain."""
    first = next(iter(parts_in(state).values()))
    if getattr(stub, "grad_scaler", None) and "grad_scaler" in first:
        stub.grad_scaler.load_state_dict(first["grad_scaler"])
