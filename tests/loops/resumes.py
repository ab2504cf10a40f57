"""Trains an example to step 6, resumes it from step 3 in new processes, and compares."""

import json

from support import CAUGHT, REPOSITORY, probe

from megatron_ckpt_fix.parity.comparison import compare
from megatron_ckpt_fix.parity.trace import Trace
from megatron_ckpt_fix.selftest.runner import ENVIRONMENT

EXAMPLES = REPOSITORY / "examples"
STOCK, FIXED = "all", ""
EXACT = "exact"
RNG = "rng-not-saved-per-dp-rank"
LOADER = "data-loader-advances-host-rng"


class Runs:
    """Collects runs, to make them all with one import of Megatron."""

    def __init__(self, script, module, adam, folder):
        self._arguments = adam, EXAMPLES / script, module, folder
        self.folder = folder
        self._runs = {}
        self._saves = {}

    def save(self, label, disable, *options, ranks=1, uneven=False, die_on=None):
        self._runs[label] = {
            "options": [*options, "--save", str(self.folder / label)],
            "disable": disable,
            "ranks": ranks,
            "uneven": uneven,
            "die_on": die_on,
        }

    def resume(self, label, saved, disable, *options, **changes):
        run = self._runs[saved]
        load = "--load", str(self.folder / saved), "--ckpt-step", "3"
        options = [*run["options"][:-2], *options, *load]
        self._runs[label] = run | {"options": options, "disable": disable} | changes
        self._saves[label] = saved

    def resume_latest(self, label, straight, source, disable, spoil=None):
        """From wherever the trackers in the folder `source` lead, or those in a spoiled copy."""
        run, load = self._runs[straight] | {"disable": disable}, str(self.folder / source)
        if spoil:
            run["spoil"] = load, str(self.folder / label), spoil
            load = str(self.folder / label)
        self._runs[label] = run | {"options": [*run["options"][:-2], "--load", load]}
        self._saves[label] = straight

    def run(self, path=()):
        runs = json.dumps(self._runs)
        self.results = probe(
            "in_loop.py", *self._arguments, runs, path=[*path, EXAMPLES], **ENVIRONMENT
        )
        return self

    def ranks(self, label):
        assert not isinstance(self.results[label], str), self.results[label]
        return self.results[label]

    def verdict(self, label):
        """`exact`, the error, or the components that differ on any rank at any step."""
        straight = self.ranks(self._saves[label])
        if isinstance(self.results[label], str):
            return self.results[label]
        differing = set()
        for first, second in zip(straight, self.results[label], strict=True):
            assert len(second["steps"]) == 3
            for one, other in zip(first["steps"][3:], second["steps"], strict=True):
                differing |= {name for name in one if one[name] != other[name]}
        return differing or EXACT

    def warnings(self, label):
        return self.ranks(label)[0]["warnings"]

    def parity(self, label):
        """The cause of the first difference, if there is one."""
        found = compare(*(Trace(self.folder / f"trace-{n}") for n in (self._saves[label], label)))
        assert list(found.steps) == [4, 5, 6]
        return found.cause if found.mismatches else ""

    def check_verified(self, label):
        found = self.verdict(label), self.parity(label), self.warnings(label)
        assert found == (EXACT, "", []), found
        (note,) = self.ranks(label)[0]["notes"]
        assert "resume verified: iteration 3, " in note and "RNG" in note.partition(". ")[0]

    def check_caught(self, label, fix):
        CAUGHT[fix].check(self.warnings(label), self.parity(label))

    def add_random_streams(self, name, *options):
        """Two ranks whose random streams part, saved and resumed by us and by stock."""
        self.save(name, FIXED, *options, ranks=2, uneven=True)
        self.save(f"{name}-stock", RNG, *options, ranks=2, uneven=True)
        self.resume(f"{name}-fixed", name, FIXED)
        self.resume(f"{name}-read-by-stock", name, RNG)
        self.resume(f"{name}-saved-by-stock", f"{name}-stock", FIXED)

    def check_random_streams(self, name, has_fault):
        self.check_verified(f"{name}-fixed")
        for ours, stock in zip(self.ranks(name), self.ranks(f"{name}-stock"), strict=True):
            assert ours["steps"] == stock["steps"]
        for label in (f"{name}-read-by-stock", f"{name}-saved-by-stock"):
            if has_fault:
                assert self.verdict(label) >= {"random streams", "loss", "weights"}
                self.check_caught(label, RNG)
            else:
                assert self.verdict(label) == EXACT
        warnings = [w for w in self.warnings(f"{name}-saved-by-stock") if "RNG differs" not in w]
        assert ["first data-parallel rank only" in each for each in warnings] == [True] * has_fault
