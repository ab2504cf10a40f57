"""Trains an example to step 6, resumes it from step 3 in new processes, and compares."""

import re

from expectations import CAUGHT
from support import REPOSITORY, Jobs

from megatron_ckpt_fix.parity.comparison import compare
from megatron_ckpt_fix.parity.trace import Trace

EXAMPLES = REPOSITORY / "examples"
STOCK, FIXED = "all", ""
EXACT = "exact"
RNG = "rng-not-saved-per-dp-rank"
LOADER = "data-loader-advances-host-rng"


def verified_in(note):
    return set(note.partition("verified: ")[2].partition(". ")[0].split(", "))


class Runs(Jobs):
    """Named runs that share one import of Megatron. Each is made when a test first reads it."""

    def __init__(self, script, module, adam, folder, path=()):
        super().__init__(
            "in_loop.py", adam, EXAMPLES / script, module, folder, path=[*path, EXAMPLES]
        )
        self.folder = folder
        self._runs = {}
        self._saves = {}  # The uninterrupted run that each resume is compared with.
        self._sources = {}  # The run whose folder it loads.

    def save(self, label, disable, *options, ranks=1, uneven=False, die_on=None, habit=None):
        self._runs[label] = {
            "options": [*options, "--save", str(self.folder / label)],
            "disable": disable,
            "ranks": ranks,
            "uneven": uneven,
            "die_on": die_on,
            "habit": habit,
        }

    def resume(self, label, saved, disable, *options, **changes):
        run = self._runs[saved]
        load = "--load", str(self.folder / saved), "--ckpt-step", "3"
        options = [*run["options"][:-2], *options, *load]
        self._runs[label] = run | {"options": options, "disable": disable} | changes
        self._saves[label] = self._sources[label] = saved

    def resume_latest(self, label, straight, source, disable, spoil=None):
        """From wherever the trackers in the folder `source` lead, or those in a spoiled copy."""
        run, load = self._runs[straight] | {"disable": disable}, str(self.folder / source)
        if spoil:
            run["spoil"] = load, str(self.folder / label), spoil
            load = str(self.folder / label)
        self._runs[label] = run | {"options": [*run["options"][:-2], "--load", load]}
        self._saves[label], self._sources[label] = straight, source

    def witnessed(self, label, options, ranks, habit, **orders):
        """Runs at once, under a `Witness` with these orders. Gives the error, if there is one."""
        self.save(label, FIXED, ranks=ranks, uneven=True, habit=habit)
        self._runs[label] |= {"options": options, "witness": orders}
        return self.result(label) if isinstance(self.result(label), str) else ""

    def __contains__(self, label):
        return label in self._runs

    def result(self, label):
        """What each rank saw, or the error as one line."""
        if (source := self._sources.get(label)) in self:
            self.result(source)
        return self[label, self._runs[label]]

    def folder_of(self, label):
        self.result(label)
        return self.folder / label

    def ranks(self, label):
        assert not isinstance(self.result(label), str), self.result(label)
        return self.result(label)

    def verdict(self, label):
        """`exact`, the error, or the components that differ on any rank at any step."""
        straight = self.ranks(self._saves[label])
        if isinstance(self.result(label), str):
            return self.result(label)
        differing = set()
        for first, second in zip(straight, self.result(label), strict=True):
            assert len(second["steps"]) == 3
            for one, other in zip(first["steps"][3:], second["steps"], strict=True):
                differing |= {name for name in one if one[name] != other[name]}
        return differing or EXACT

    def warnings(self, label):
        return self.ranks(label)[0]["warnings"]

    def note(self, label):
        """The guard's line, in a job without warnings."""
        assert self.warnings(label) == [], self.warnings(label)
        (note,) = self.ranks(label)[0]["notes"]
        return note

    def alarm(self, label, kind):
        """The one warning, of a resume that is not called verified."""
        (warning,) = self.warnings(label)
        assert f"[{kind}]" in warning and self.ranks(label)[0]["notes"] == [], warning
        return warning

    def parity(self, label):
        """The cause of the first difference, if there is one."""
        found = compare(self._trace(self._saves[label]), self._trace(label))
        assert list(found.steps) == [4, 5, 6]
        return found.cause if found.mismatches else ""

    def _trace(self, label):
        self.result(label)
        return Trace(self.folder / f"trace-{label}")

    def check_verified(self, label):
        found = self.verdict(label), self.parity(label), self.warnings(label)
        assert found == (EXACT, "", []), found
        note = self.note(label)
        assert "resume verified: iteration 3, " in note
        assert {"position", "RNG", "data", "settings"} <= verified_in(note), note

    def check_caught(self, label, fix):
        CAUGHT[fix].check(self.warnings(label), self.parity(label))

    def add_random_streams(self, name, *options):
        """Two ranks whose random streams part, saved and resumed by us and by stock."""
        self.save(name, FIXED, *options, ranks=2, uneven=True)
        self.save(f"{name}-stock", RNG, *options, ranks=2, uneven=True)
        self.resume(f"{name}-fixed", name, FIXED)
        self.resume(f"{name}-read-by-stock", name, RNG)
        self.resume(f"{name}-saved-by-stock", f"{name}-stock", FIXED)

    def check_own_shards(self, label, saving, loading, strict):
        """With those options of the loop. Stock must load the checkpoint under `raise_all`."""
        self.save(label, FIXED, *saving, ranks=2, uneven=True)
        self.resume(f"{label}-fixed", label, FIXED, *loading, *strict)
        self.resume(f"{label}-alone", label, "storage,guard", *loading)
        self.resume(f"{label}-stock", label, f"{RNG},storage,guard", *loading, *strict)
        self.check_verified(f"{label}-fixed")
        assert (self.verdict(f"{label}-alone"), self.warnings(f"{label}-alone")) == (EXACT, [])
        assert self.verdict(f"{label}-stock") >= {"random streams"}
        for step in (3, 6):  # The second save may reuse the plan of the first.
            index = self.folder / label / f"iter_{step:07}" / ".metadata"
            listed = re.findall(rb"rng_state/shard_([\d.]+_[\d.]+)", index.read_bytes())
            assert listed[:3] == [b"0_3", b"0.0_1.1", b"1_3"]  # Stock's check needs ours first.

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
