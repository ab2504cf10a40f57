"""Every fix, by tier. `exact` works alone, and each later tier may need the earlier ones."""

from . import exact, guard, storage

TIERS = {"exact": exact.FIXES, "storage": storage.FIXES, "guard": guard.FIXES}
FIXES = tuple(fix for fixes in TIERS.values() for fix in fixes)
NAMES_BY_TIER = {tier: [fix.name for fix in fixes] for tier, fixes in TIERS.items()}
