"""The guard, which compares a resumed job's live state with the one that was saved."""
