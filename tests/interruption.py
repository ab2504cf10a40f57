"""Turns a finished save into one that was cut off."""

import json
import os

from megatron_ckpt_fix.runtime.disk import journal
from megatron_ckpt_fix.runtime.paths import STAGING, TRAIN_STATE


def interrupt(folder):
    """As if the job was killed just after it had committed the save."""
    names, staging = sorted(os.listdir(folder)), folder / f"{STAGING}0"
    staging.mkdir()
    names = [name for name in names if name not in (TRAIN_STATE, "run_config.yaml")]
    for name in names:
        (folder / name).rename(staging / name)
    text = json.dumps({journal._KEY: 1, "staging": staging.name, "files": names})
    (folder / "metadata.json").write_text(text)
