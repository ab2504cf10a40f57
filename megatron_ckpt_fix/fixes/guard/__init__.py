"""The fixes that watch a save and a resume, and change neither."""

from . import data, evaluation, local_checkpoints, missing_keys, position, settings, state

# The position gives the patch its number, so a new fix goes last.
FIXES = (
    state.FIX,
    settings.FIX,
    position.FIX,
    data.FIX,
    missing_keys.FIX,
    evaluation.FIX,
    local_checkpoints.FIX,
)
