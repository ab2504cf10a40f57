"""`make docs`: writes the generated parts of docs/ from the fixes and the tests' expectations."""

import re
from collections.abc import Iterable, Mapping

from megatron_ckpt_fix.engine.fix import Fix
from megatron_ckpt_fix.fixes import FIXES, TIERS
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from tests import expectations
from tests.expectations import Remark

from .releases import BRIDGE, PYTHON, REPOSITORY, RESILIENCY

REPORT = re.compile(r"https://github\.com/[\w.-]+/([\w.-]+)/(?:issues|pull|discussions)/(\d+)")
_LEGEND = {
    "yes": "The release has the fault, and the fix repairs it.",
    "no": "The release does not have the fault. `doctor` reports the fix as `fixed-upstream`.",
    "async saves": "Only asynchronous saves have the fault.",
    "old checkpoints": "The release's own `torch_dist` checkpoints are not affected. The fix "
    "matters for checkpoints from earlier releases, or in the legacy format.",
    "other formats": "`torch_dist` is repaired upstream, and the other formats have the fault.",
    "no, but applied": "The release does not run into the fault. The fix still reports `applied`, "
    "and has no effect.",
    "LM, Bridge": "The fault is in a [training loop](training-loops.md), so the cell judges "
    "Megatron-LM's and Megatron-Bridge's separately. It leaves out a loop that we do not test "
    "with that release.",
    "n/a": "The fix edits a package that we do not test with that release.",
    "by torch": "The fault is in torch, so the release of Megatron does not matter.",
    "on": "The guard repairs no fault. It works on that release.",
}


def main() -> None:
    _fill("fixes.md", "symptoms", "\n\n".join([_legend(), *map(_tier, TIERS)]))
    _fill("fixes.md", "causes", "\n\n".join(map(_section, FIXES)))
    rows = ([f"`{name}`", *(_outcomes(name, release) for release in PYTHON)] for name in SCENARIOS)
    _fill("support.md", "scenarios", _table(["Scenario", *PYTHON], rows))
    rows = ([f"`{fix}`", *map(_caught, row)] for fix, row in expectations.CAUGHT.items())
    _fill("guard.md", "caught", _table(["Fix", "The guard", "Parity"], rows))


def cell(fix: Fix, release: str) -> str:
    """Whether that release has the fault, in a word of the legend."""
    name = fix.name
    if fix in TIERS["guard"]:
        return "on"
    if name in expectations.IN_TORCH:
        return "by torch"
    if name in expectations.IN_RESILIENCY and fix not in expectations.CORE_FIXES:
        if release not in RESILIENCY:
            return "n/a"
        has_fault = expectations.resiliency_has_fault(name, RESILIENCY[release])
        return _word(has_fault, expectations.NARROWER.get(name, {}), release)
    has_fault = expectations.has_fault(name, release)
    if name not in expectations.IN_LOOPS:
        return _word(has_fault, expectations.NARROWER.get(name, {}), release)
    loops = []
    if expectations.is_shipped(name, release):
        loops.append(f"LM: {_word(has_fault, expectations.NARROWER_IN_LM.get(name, {}), release)}")
    if name in expectations.IN_BRIDGE and release in BRIDGE:
        version, narrower = BRIDGE[release][0], expectations.NARROWER_IN_BRIDGE.get(name, {})
        has_fault = expectations.bridge_has_fault(name, version)
        loops.append(f"Bridge: {_word(has_fault, narrower, version)}")
    return "; ".join(loops) or "n/a"


def _word(has_fault: bool, narrower: Mapping[str, str], version: str) -> str:
    words = [word for since, word in narrower.items() if expectations.at_least(version, since)]
    return ["yes", *words][-1] if has_fault else "no"


def _legend() -> str:
    bridges = ", ".join(f"{bridge} with {release}" for release, (bridge, _) in BRIDGE.items())
    resiliency = ", ".join(f"{version} with {release}" for release, version in RESILIENCY.items())
    return (
        "The reports are public issues and pull requests about the fault.\n"
        "Each further column is a release of megatron-core, and says whether it has the fault.\n"
        "Megatron-LM's loop is the one in that wheel, which holds it from 0.17.1 on.\n"
        f"Megatron-Bridge is {bridges}.\n"
        f"nvidia-resiliency-ext is {resiliency}.\n\n"
    ) + _table(["Cell", "Meaning"], map(list, _LEGEND.items()))


def _tier(tier: str) -> str:
    rows = (
        [_links([fix.name]), fix.symptom, _reports(fix), *(cell(fix, each) for each in PYTHON)]
        for fix in TIERS[tier]
    )
    return f"## The `{tier}` tier\n\n{_table(['Fix', 'Symptom', 'Reports', *PYTHON], rows)}"


def _reports(fix: Fix) -> str:
    """Also the pull requests that repair the fault upstream, since they describe it."""
    found = REPORT.finditer(" ".join([*fix.reports, fix.upstream]))
    return ", ".join(dict.fromkeys(f"[{each[1]}#{each[2]}]({each[0]})" for each in found))


def _section(fix: Fix) -> str:
    kind = "the test" if fix.shown_by.startswith("test_") else "the selftest's scenario"
    facts = {
        "Cause": fix.cause,
        "Upstream": fix.upstream,
        "Shown by": f"{kind} `{fix.shown_by}`.",
    }
    if fix.needs:
        facts["Needs"] = f"{_links(fix.needs)}, without which it does nothing."
    if fix.unmasks:
        facts["Use it with"] = f"{_links(fix.unmasks)}, or the crash becomes a silent drift."
    lines = "\n".join(f"- {label}: {text}" for label, text in facts.items())
    return f"### {fix.name}\n\n{fix.title.removesuffix('.')}.\n\n{lines}"


def _links(names: Iterable[str]) -> str:
    return ", ".join(f"[`{name}`](#{name})" for name in names)


def _outcomes(scenario: str, release: str) -> str:
    stock = expectations.outcome_on_stock(scenario, release)
    fixed = expectations.expected_outcome(scenario, release)
    return fixed if fixed == "untested" else f"{stock} → {fixed}"


def _caught(expected: str | Remark) -> str:
    return expected.text if isinstance(expected, Remark) else f"`{expected}`"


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
