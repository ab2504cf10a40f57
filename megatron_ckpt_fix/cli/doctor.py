"""List the versions found, and each fix's state for this installation."""

import argparse

from ..diagnosis import diagnose
from ..engine.fix import State
from ..fixes import NAMES_BY_TIER
from ._output import add_json_flag, print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    versions, outcomes, problems, warnings = diagnose()
    if options.json:
        states = {name: outcome.state.value for name, outcome in outcomes.items()}
        print_json(
            {
                "versions": versions,
                "fixes": states,
                "tiers": NAMES_BY_TIER,
                "problems": problems,
                "warnings": warnings,
            }
        )
    else:
        print_table(("package", "version"), ((n, v or "not found") for n, v in versions.items()))
        for tier, names in NAMES_BY_TIER.items():
            print(f"\nTier: {tier}")
            print_table(("fix", "state"), ((name, outcomes[name].state.value) for name in names))
        for name, (state, reason) in outcomes.items():
            if state is State.DISABLED and reason:
                print(f"\nNote: {name} is disabled too: {reason}.")
        for problem in problems:
            print(f"\nProblem: {problem}")
        for warning in warnings:
            print(f"\nWarning: {warning}")
    return 1 if problems else 0
