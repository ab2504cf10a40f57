"""Helpers of the `storage` tier: crash-safe saves and checked loads."""
