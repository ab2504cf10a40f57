"""The commands for a run's whole folder."""
