"""What Megatron's keys say about a tensor or an object."""

import fnmatch
import re
from typing import NamedTuple

_OPTIMIZER = r"(?:chained_\d+\.)*optimizer\."
_NAMED = re.compile(_OPTIMIZER + r"state\.(\w+)\.(.+)")
_DTYPE = r"\.dtype_(?:param_torch:(\w+)|\(torch\.(\w+), torch\.\w+\))"
_BUCKET = re.compile(
    rf"({_OPTIMIZER}distributed\..*\.gbuf_idx_\d+){_DTYPE}\.(bucket_idx_\d+)\.(\w+)"
)
_GATHERED = re.compile(_OPTIMIZER + r"distributed\..*\.param_state/")

MASTERS = ("param", "fp32_param", "master_param")
SECOND_MOMENTS = ("exp_avg_sq", "max_exp_avg_sq")


class Role(NamedTuple):
    """Both texts are empty for the model's own tensors."""

    state: str = ""  # Such as "exp_avg".
    weight: str = ""  # The model's key, where the optimizer's state is stored by name.
    bucket: str = ""  # The same for each state of a bucket, and on each release.
    weight_dtype: str = ""  # That of the weights in the bucket.


def role_of(key: str) -> Role:
    if found := _NAMED.fullmatch(key):
        return Role(found[1], weight=found[2])
    if found := _BUCKET.fullmatch(key):
        dtype = found[2] or found[3]
        return Role(found[5], bucket=f"{found[1]}.{dtype}.{found[4]}", weight_dtype=dtype)
    return Role(key.rpartition(".")[2]) if is_optimizer(key) else Role()


def neutral(key: str) -> str:
    """Releases spell a bucket's type in two ways."""
    role = role_of(key)
    return f"{role.bucket}.{role.state}" if role.bucket else key


def with_state(key: str, state: str) -> str:
    """The key of the same parameter's, or the same bucket's, other state."""
    if found := _NAMED.fullmatch(key):
        return key[: found.start(1)] + state + key[found.end(1) :]
    return f"{key.rpartition('.')[0]}.{state}"


def is_optimizer(key: str) -> bool:
    return bool(re.match(_OPTIMIZER, key))


def is_gathered_state(key: str) -> bool:
    """The one object in which `dp_zero_gather_scatter` keeps masters and moments."""
    return bool(_GATHERED.match(key))


def component_of(key: str) -> str:
    state = role_of(key).state
    if state in MASTERS:
        return "master weights"
    if state in SECOND_MOMENTS:
        return "second moments"
    if state in ("exp_avg", "momentum_buffer"):
        return "first moments"
    if is_gathered_state(key):
        return "master weights and moments"
    return "other optimizer state" if state else "model"


def matches(key: str, pattern: str) -> bool:
    """A shell pattern for the whole key, or for its start up to a dot or a slash."""
    stem = pattern.rstrip("./")
    return fnmatch.fnmatchcase(key, pattern) or fnmatch.fnmatchcase(key, f"{stem}[./]*")
