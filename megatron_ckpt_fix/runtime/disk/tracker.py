"""The training loops' `latest_checkpointed_iteration.txt`."""

import codecs
import re
from pathlib import Path

from ..errors import Damaged, typed_like


def parse_tracker(path: Path) -> str:
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").strip().lower()
    if not re.fullmatch(r"\+?[0-9]{1,100}|release", text):
        error = Damaged(
            f"{path} {f'holds {text[:40]!a}' if text else 'is empty'}: write into it the number "
            "of the iteration to resume from"
        )
        raise typed_like(error, ValueError)
    return text
