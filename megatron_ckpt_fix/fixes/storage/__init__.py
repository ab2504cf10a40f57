"""The fixes to how a checkpoint's files are written, read and chosen."""

from . import (
    async_save_shares_host_tensors,
    checkpoint_read_unchecked,
    failed_load_exits_zero,
    failed_writer_hangs,
    foreign_shard_unnoticed,
    leftover_common_pt_wins,
    legacy_files_read_unchecked,
    local_checkpoint_read_unchecked,
    missing_key_unexplained,
    new_keys_fail_load,
    plan_cache_read_unchecked,
    resiliency_worker_hangs,
    save_overwrites_in_place,
    strict_mismatch_unexplained,
    tracker_misread,
    tracker_written_in_place,
    train_state_read_unchecked,
    wrong_load_path_starts_fresh,
)

# The position gives the patch its number, so a new fix goes last.
FIXES = (
    save_overwrites_in_place.FIX,
    failed_writer_hangs.FIX,
    resiliency_worker_hangs.FIX,
    checkpoint_read_unchecked.FIX,
    foreign_shard_unnoticed.FIX,
    leftover_common_pt_wins.FIX,
    legacy_files_read_unchecked.FIX,
    plan_cache_read_unchecked.FIX,
    train_state_read_unchecked.FIX,
    tracker_written_in_place.FIX,
    tracker_misread.FIX,
    failed_load_exits_zero.FIX,
    wrong_load_path_starts_fresh.FIX,
    async_save_shares_host_tensors.FIX,
    local_checkpoint_read_unchecked.FIX,
    missing_key_unexplained.FIX,
    new_keys_fail_load.FIX,
    strict_mismatch_unexplained.FIX,
)
