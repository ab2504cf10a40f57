"""Regenerates patches/ from the wheels on PyPI."""

import shutil
import sys

from megatron_ckpt_fix import patching
from megatron_ckpt_fix.fixes import FIXES

from .releases import REPOSITORY, WITH_SERIES, unpack_source


def main() -> None:
    for release in WITH_SERIES:
        tree = patching.find_tree(unpack_source(sys.executable, release))
        output = REPOSITORY / "patches" / f"core-{release}"
        shutil.rmtree(output, ignore_errors=True)
        patching.write_series(tree, [fix.name for fix in FIXES], output)


if __name__ == "__main__":
    main()
