"""The kinds of warning. Users list them in `MEGATRON_CKPT_FIX_STRICT`, so the values are fixed."""

STATE = "state"  # State was lost, changed or not found.
DATA = "data"  # The next samples are other ones.
SETTINGS = "settings"  # A setting that changes the arithmetic differs, or an option was overruled.
LAYOUT = "layout"  # What another number of ranks must cost, such as their random streams.
FRESH_START = "fresh-start"  # Training starts from scratch although a resume seems meant.
STORAGE = "storage"  # A save or load has less protection than usual, or a recovery took place.
TRUST = "trust"  # A pickle names something that is not trusted.
FIXES = "fixes"  # A fix is unrecognised or shadowed.
UNVERIFIED = "unverified"  # A resume could not be compared.

ALL = (STATE, DATA, SETTINGS, LAYOUT, FRESH_START, STORAGE, TRUST, FIXES, UNVERIFIED)
