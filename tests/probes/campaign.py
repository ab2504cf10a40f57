"""Seeded faults in saves and in saved files, and what a load then gives."""

import dataclasses
import functools
import os
import random
import shutil
import sys
import tempfile
from pathlib import Path

from serving import serve

from megatron_ckpt_fix.selftest import machine
from megatron_ckpt_fix.selftest.launch import Launcher, RankFailed

machine.prepare("native", False)

import toy  # noqa: E402
from mishaps import Mishap  # noqa: E402

THEIRS = ("notes.txt", "tokenizer/vocabulary.json")
STAGING, WRITERS = "save-overwrites-in-place", "failed-writer-hangs,resiliency-worker-hangs"


class Campaign:
    def __init__(self, root, is_full):
        self.root, self.is_full = root, is_full
        self.launcher = Launcher("native", False, root, fork=True, timeout=60)
        self.random = random.Random(5)
        self.setups = [
            ("sync", 2, False),
            ("async", 2, False),
            ("sync", 1, False),
            ("sync", 2, True),
        ]
        self.setups += [("async", 1, False), ("async", 2, True)] * is_full
        # Drawn now, so that each part meets the same faults whichever other parts have run.
        self.timed_kills = [
            (self.random.randrange(len(self.setups)), self.random.random())
            for _ in range(200 if is_full else 4)
        ]
        self.timed_kills_of_stock = [self.random.random() for _ in range(50 * is_full)]
        self.saves, self.damages = [], []
        for writer, disable in (("ours", ""), ("stock", "all")):
            for version in (toy.OLD, toy.NEW):
                self.run(
                    functools.partial(toy.save, root / writer / f"iter_{version}", version),
                    2,
                    disable,
                )

    def run(self, work, ranks=1, disable="", timeout=60):
        return dataclasses.replace(self.launcher, timeout=timeout).run(work, ranks, disable, "run")

    def save(self, kind, when, mode="sync", ranks=2, first=False, disable="", timeout=60):
        folder = Path(tempfile.mkdtemp(prefix="save-", dir=self.root), "iter_9")
        if first:
            folder.mkdir(parents=True)
        else:
            shutil.copytree(
                self.root / ("stock" if len(self.saves) % 2 else "ours") / "iter_1", folder
            )
        (folder / "tokenizer").mkdir()
        for name in THEIRS:
            (folder / name).write_text(name)
        case = {"kind": kind, "when": when, "mode": mode, "ranks": ranks, "first": first}
        case |= {"disable": disable, "folder": str(folder)}
        self.saves.append(case)
        try:
            results = self.run(Mishap(kind, when, folder, mode), ranks, disable, timeout)
        except RankFailed as error:
            case["ended"] = "hung" if "no result after" in str(error) else "killed"
            return None
        case["ended"] = [error for error, *_ in results]
        return max(count for _, count, _ in results), results[0][2]

    def break_saves(self):
        self.saves, durations = [], []
        for number, setup in enumerate(self.setups):
            operations, seconds = self.save("nothing", 0, *setup)
            durations.append(seconds)
            stride = 1 if self.is_full else 3 if number == 0 else 11
            for when in range(1 + number % stride, operations + 1, stride):
                self.save("kill", when, *setup)
                self.save("write error", when, *setup)
            for limit in (40_000, 300_000)[: 1 + self.is_full]:
                self.save("size limit", limit, *setup)
        for number, fraction in self.timed_kills:
            self.save("timed kill", fraction * durations[number], *self.setups[number])
        for mode in ("sync", "async", "persistent"):
            for rank in (1, 0)[: 1 + self.is_full]:
                self.save("dead writer", rank, mode)
        self.save("nothing", 0, "persistent")
        return self.judge_saves()

    def break_stock_saves(self):
        self.saves = []
        operations, seconds = self.save("nothing", 0, disable="all")
        for when in range(1, operations + 1, 1 if self.is_full else 2):
            self.save("kill", when, disable="all")
        for fraction in self.timed_kills_of_stock:
            self.save("timed kill", fraction * seconds, disable="all")
        self.save("size limit", 40_000, ranks=1, disable=STAGING)
        self.save("dead writer", 1, "persistent", disable=WRITERS, timeout=3)
        return self.judge_saves()

    def judge_saves(self):
        for disable in {case["disable"] for case in self.saves}:
            cases = [case for case in self.saves if case["disable"] == disable]
            (found,) = self.run(functools.partial(aftermath, cases), disable=disable, timeout=1800)
            for case, more in zip(cases, found, strict=True):
                case.update(more)
        return self.saves

    def damage(self):
        kinds = ["missing", "truncated", "zeroed", "all zeroed", "foreign", *["flipped"] * 3]
        for writer in ("ours", "stock"):
            names = sorted(os.listdir(self.root / writer / "iter_2"))
            cases = [(kind, name) for kind in dict.fromkeys(kinds) for name in names]
            while self.is_full and len(cases) < 200:
                cases.append(
                    (
                        self.random.choice(["truncated", "zeroed", *kinds[-3:]]),
                        self.random.choice(names),
                    )
                )
            for kind, name in cases:
                parent = self.root / "damages" / str(len(self.damages))
                shutil.copytree(self.root / writer, parent)
                file = parent / "iter_2" / name
                spoil(kind, file, parent / "iter_1" / name, self.random)
                self.damages.append({"writer": writer, "kind": kind, "file": str(file)})
        folders = [Path(case["file"]).parent for case in self.damages]
        loaders = {"ours": "", "stock": "all"}
        for loader, disable in loaders.items():
            (found,) = self.run(lambda: list(map(toy.outcome, folders)), 1, disable, 1800)
            for case, outcome in zip(self.damages, found, strict=True):
                case[f"loaded by {loader}"] = outcome
        return self.damages

    def load_intact(self):
        return {
            writer: self.run(
                functools.partial(toy.outcome, self.root / writer / "iter_2"), 2, "all"
            )[0]
            for writer in ("ours", "stock")
        }


def spoil(kind, file, other, rng):
    content = bytearray(file.read_bytes())
    at = rng.randrange(len(content))
    if kind == "missing":
        file.unlink()
        return
    if kind == "foreign":
        content = other.read_bytes()
    elif kind == "truncated":
        del content[at:]
    elif kind == "flipped":
        content[at] ^= 1 << rng.randrange(8)
    else:
        span = slice(None) if kind == "all zeroed" else slice(at, at + rng.choice([1, 512, 4096]))
        content[span] = bytes(len(content[span]))
    file.write_bytes(content)


def aftermath(cases):
    found = []
    for number, case in enumerate(cases):
        folder = Path(case["folder"])
        seen = {
            "journal": (folder / "metadata.json").is_file()
            and b"interrupted" in (folder / "metadata.json").read_bytes()
        }
        if not case["disable"] and number % 4 == 0:  # The next save, before any load has tidied up.
            again = shutil.copytree(folder, folder.with_name("again"))
            toy.save(again, toy.OLD)
            seen["again"] = [toy.outcome(again), sorted(os.listdir(again))]
            shutil.rmtree(again)
        seen["loaded"] = toy.outcome(folder)
        seen["theirs"] = [(folder / name).read_text() for name in THEIRS] == list(THEIRS)
        found.append(seen)
        shutil.rmtree(folder)
    return found


if __name__ == "__main__":
    campaign = Campaign(Path(sys.argv[1]), is_full=sys.argv[2] == "full")
    parts = {
        "saves": campaign.break_saves,
        "saves without fixes": campaign.break_stock_saves,
        "damages": campaign.damage,
        "intact": campaign.load_intact,
    }
    serve(lambda part: parts[part]())
