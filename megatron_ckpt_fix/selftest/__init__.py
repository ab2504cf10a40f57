"""Trains, saves and resumes a small real Megatron job, on stock and with the fixes."""
