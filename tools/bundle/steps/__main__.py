"""Takes a step's name and its limit in seconds, and leaves the result in the working folder."""

import importlib
import json
import sys
import time
from pathlib import Path

from ..supervision import RESULT

if __name__ == "__main__":
    name, limit = sys.argv[1:]
    deadline = time.monotonic() + float(limit)
    step = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
    Path(RESULT).write_text(json.dumps(step.run(Path.cwd(), deadline).as_json()))
