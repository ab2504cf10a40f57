"""Writes the generated tables in docs/ from the results of `make matrix`."""

import json
import re
from collections.abc import Iterable
from typing import Any

from megatron_ckpt_fix.fixes import FIXES

from .releases import PYTHON, REPOSITORY, RESULTS


def main() -> None:
    states = {release: _report(release, "doctor")["fixes"] for release in PYTHON}
    _fill(
        "fixes.md",
        "symptoms",
        _table(
            ["Fix", "Symptom", *PYTHON],
            (
                [
                    f"[`{fix.name}`](#{fix.name})",
                    fix.symptom,
                    *(states[r][fix.name] for r in PYTHON),
                ]
                for fix in FIXES
            ),
        ),
    )
    causes = (f"### {fix.name}\n\n{fix.cause}\n\nUpstream: {fix.upstream}" for fix in FIXES)
    _fill("fixes.md", "causes", "\n\n".join(causes))

    runs = [_report(release, "selftest")["scenarios"] for release in PYTHON]
    rows = ([f"`{row[0]['name']}`", *map(_cell, row)] for row in zip(*runs, strict=True))
    _fill("support.md", "scenarios", _table(["Scenario", *PYTHON], rows))


def _report(release: str, command: str) -> Any:
    return json.loads((RESULTS / f"{release}-{command}.json").read_text())


def _cell(result: dict[str, Any]) -> str:
    if result["fixed"]["outcome"] == "untested":
        return "untested"
    return f"{result['stock']['outcome']} → {result['fixed']['outcome']}"


def _table(headings: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _fill(page: str, section: str, text: str) -> None:
    path = REPOSITORY / "docs" / page
    between = re.compile(rf"(<!-- generated: {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    filled, count = between.subn(lambda found: f"{found[1]}{text}\n{found[2]}", path.read_text())
    if count != 1:
        raise SystemExit(f"{path} must have one generated section named {section}")
    path.write_text(filled)


if __name__ == "__main__":
    main()
