"""One seed of the requeue campaign: kills, damage, rollbacks and requeues in a random order."""

import json
import shutil
import signal
from collections import Counter
from random import Random
from typing import NamedTuple

import requeue_damage
from requeue_model import SCRATCH, STATE, STOP, TEXT, Model, Save
from support import TESTS, python, snapshot

LAST_STEP = 12
# Bridge's section for each option that is not in `checkpoint`.
_SECTIONS = {
    "train_iters": "train",
    "seed": "rng",
    "lr": "optimizer",
    "override_opt_param_scheduler": "scheduler",
    "use_checkpoint_opt_param_scheduler": "scheduler",
}


class Setup(NamedTuple):
    ranks: int
    has_non_persistent: bool
    is_async: bool


class Campaign:
    def __init__(self, loop, setup, seed, length, has_variable=True):
        self._loop, self._setup, self._has_variable = loop, setup, has_variable
        self._random, self._length = Random(seed), length
        self._name = f"seed-{seed}-of-{length}{'' if has_variable else '-off'}"
        self._root = loop.runs.folder / self._name / "run"
        self._root.parent.mkdir()
        self._model, self._events, self._counts = Model(self._root), [], Counter()
        self._states = {}  # By detours, rank and step.

    def run(self):
        """Gives a count of each kind of event. A failure tells the seed and all its events."""
        try:
            self._learn_the_unbroken_run()
            self._launch(steps=self._random.randint(4, 8))
            for _ in range(self._length):
                for _ in range(self._random.choice([0, 1, 1, 1, 2, 2, 3])):
                    self._meddle()
                self._requeue()
            self._finish()
        except Exception as error:
            story = "\n".join([f"{self._name}, {self._setup}:", *self._events, f"{error}\n"])
            raise AssertionError(story) from error
        shutil.rmtree(self._root.parent)
        return self._counts

    def _learn_the_unbroken_run(self):
        """It neither saves nor loads."""
        runs, ranks = self._loop.runs, self._setup.ranks
        label = f"unbroken-{ranks}"
        assert not runs.witnessed(
            label, self._spell(train_iters=LAST_STEP), ranks, None, **self._places(label)
        )
        for rank, states in enumerate(self._loop.steps(label)):
            assert len(states) == LAST_STEP
            self._states |= {((), rank, step): state for step, state in enumerate(states, 1)}

    def _meddle(self):
        weights = {
            self._damage_checkpoints: 8,
            self._damage_trackers: 4,
            self._roll_back: 2,
            self._roll_back_to: 3,
            self._edit_tracker: 1,
            self._prune: 1,
        }
        if self._model.whole():
            self._random.choices(list(weights), weights.values())[0]()

    def _requeue(self):
        random, model = self._random, self._model
        moments = [("step", 60), ("commit", 24)] + [("start", 16)] * 2 * (not model.is_sound())
        since, most = random.choice([*moments, (None, 1)])
        plan = {"kill": (since, random.randint(1, most)), "steps": random.randint(1, 5)}
        if random.random() < 0.3 and not model.has_garbled_tracker():
            plan["chosen"] = self._earlier_save()
        is_astray = any(getattr(each, "detours", ()) for each in model.outcomes())
        if random.random() < 0.4 and (plan.get("chosen") or not is_astray):
            plan["lr"] = random.randint(20, 80) / 1e4
        self._launch(**plan)

    def _finish(self):
        """As its owner would, who knows which branch is the true one."""
        model = self._model
        if any(getattr(each, "detours", ()) for each in model.outcomes()):
            if true := [save for save in self._nameable() if not save.detours]:
                self._roll_back(max(true, key=lambda save: save.iteration), may_die=False)
            else:
                self._start_anew()
        if self._launch() == STOP:
            self._launch()
        (tip,) = self._model.tips
        assert (tip.iteration, tip.detours) == (LAST_STEP, ()), f"it has ended at {tip}"
        self._counts["runs that ended as the unbroken one"] += 1

    def _launch(self, steps=None, kill=(None, 0), chosen=None, lr=None):
        model, label = self._model, f"{self._name}-{len(self._events)}"
        outcomes = [chosen] if chosen else model.outcomes()
        is_sound, tracked, before = model.is_sound(), model.tracked(), self._snapshot()
        damaged = self._damaged_shards()
        line = set.intersection(*(set(model.line_of(tip)) for tip in model.tips))
        is_recorded = all(tip in line and tip.is_whole is not None for tip in model.tips)
        self._tell(f"launch {label}: {steps=} {kill=} {chosen=} {lr=}, expecting {outcomes}")
        error = self._loop.runs.witnessed(
            label,
            self._options(outcomes, chosen, lr),
            self._setup.ranks,
            "recovering" if self._has_variable else None,
            **self._places(label),
            kill=kill,
            steps=steps,
            not_step=steps and LAST_STEP,
            is_async=self._setup.is_async,
        )
        lines = (self._loop.runs.folder / f"{label}.diary").read_text().splitlines()
        diary = [json.loads(line) for line in lines]
        killed = _details(diary, "killed")
        self._counts.update(["launches", *(f"kills {where}" for where in killed[:1])])
        self._counts["rollbacks by ckpt_step"] += bool(chosen)
        began = next((at for at, entry in enumerate(diary) if entry[1] == "training"), None)
        if began is None and killed:
            self._tell("  killed before its first step")
            self._check_nothing_is_lost(damaged)
            return None
        if began is None:
            self._tell(f"  stopped: {error}")
            assert STOP in outcomes, "it must not stop"
            assert "CheckpointFixError" in error or "Damaged" in error, "it does not say why"
            assert self._snapshot() == before, "a launch that stops must change nothing"
            self._counts["stops with nothing whole left"] += 1
            self._start_anew()
            return STOP
        assert killed or not error, f"it has failed: {error}"
        loaded = _details(diary[:began], "loaded")
        start = model.saves.get(self._root / loaded[-1], loaded[-1]) if loaded else SCRATCH
        warnings = [text for text in _details(diary, "warning") if "[storage]" in text]
        self._tell(f"  resumed from {start}", *(f"\n  {text}" for text in warnings))
        assert start in outcomes, "it has resumed from the wrong place"
        if start != SCRATCH:
            allowed = [0] if chosen or is_sound else [0, 1] if start.folder in tracked else [1]
            assert len(warnings) in allowed, f"expected {allowed} warnings of the kind `storage`"
            assert "unknown" not in "".join(warnings) or not is_recorded, "it has forgotten"
            start.is_whole = True
            if warnings:
                model.settle(start)
                self._counts["recoveries"] += 1
        self._follow(diary[began:], start, lr)
        # The loop may save over a damaged checkpoint, unless a recovery has passed over it.
        passed_over = [save for save in line if warnings and save.iteration > start.iteration]
        damaged = {
            save: shards
            for save, shards in damaged.items()
            if save in passed_over or save in model.saves.values()
        }
        self._check_nothing_is_lost(damaged, _details(diary, "removing"))
        return start

    def _follow(self, diary, last, lr):
        """Compares each step, and tells the model of each save."""
        model, detours = self._model, getattr(last, "detours", ())
        if lr:
            detours += ((getattr(last, "iteration", 0), lr),)
        for rank, what, detail in diary:
            if what == "step":
                self._compare(detours, rank, *detail)
            elif what == "committed" and self._root / detail != getattr(last, "folder", None):
                model.commit(last := Save(self._root / detail, last, detours))
                self._tell(f"  committed {last}")
            elif what == "tracked":
                model.settle(model.saves[self._root / detail])
                self._events[-1] += f", tracked {int(detail[-7:])}"
            elif what == "removing" and (save := model.saves.get(self._root / detail)):
                assert model.tips != [save], f"it removes {save}, which the next launch needs"
                save.is_whole = save.is_whole and None

    def _compare(self, detours, rank, step, state):
        """A detour is compared with its own first run, and must differ from the true line."""
        expected = self._states.setdefault((detours, rank, step), state)
        differing = [name for name in state if state[name] != expected[name]]
        assert not differing, f"step {step} differs on rank {rank} in {differing}"
        assert not detours or state != self._states[(), rank, step], "the detour is none"
        self._counts["steps compared with the unbroken run"] += not (detours or rank)

    def _options(self, outcomes, chosen, lr):
        """A detour saves at other steps, so that its iterations lie between the true ones."""
        options = {"train_iters": LAST_STEP, "save": str(self._root), "load": str(self._root)}
        options["save_interval"] = 2 if lr else 3
        if SCRATCH not in outcomes:  # So that whatever the load leaves out would show.
            options["seed"] = self._random.randint(1, 1000)
        if chosen:
            options["ckpt_step"] = chosen.iteration
        if lr:
            options |= {"lr": lr, "override_opt_param_scheduler": True}
        elif any(getattr(each, "detours", ()) for each in outcomes):
            options["use_checkpoint_opt_param_scheduler"] = True
        if self._setup.has_non_persistent:
            options["non_persistent_ckpt_type"] = "global"
            options["non_persistent_save_interval"] = 1 if lr else 2
        if self._setup.is_async:
            options |= {"async_save": True, "async_strategy": "mcore"}
            options["use_persistent_ckpt_worker"] = True
        return self._spell(**options)

    def _spell(self, **options):
        if self._loop.is_bridge:
            return [f"{_SECTIONS.get(k, 'checkpoint')}.{k}={v!r}" for k, v in options.items()]
        return [
            f"--{k.replace('_', '-')}{'' if v is True else f'={v}'}" for k, v in options.items()
        ]

    def _places(self, label):
        folder = self._loop.runs.folder
        (folder / f"{label}.diary").touch()
        root = self._root if label.startswith(self._name) else folder / label
        return {"folder": str(root), "diary": str(folder / f"{label}.diary")}

    def _damage_checkpoints(self):
        """Mostly the newest of the line, and seldom all of it."""
        random, model = self._random, self._model
        line = [save for save in model.line_of(model.tips[-1]) if save.is_whole]
        spared = line[-1:] if random.random() < 0.95 else []
        victims = line[: random.choice([1, 1, 1, 2, 3])]
        if random.random() < 0.25:
            victims.append(random.choice(model.whole()))
        for save in (save for save in dict.fromkeys(victims) if save not in spared):
            damage = random.choice(requeue_damage.OF_CHECKPOINTS)
            self._tell(f"damage {save}: {damage.__name__} {damage(save.folder, random)}")
            save.is_whole = False
            self._counts["damaged checkpoints"] += 1
        model.forget_the_gone()

    def _damage_trackers(self):
        random, files = self._random, self._model.trackers()
        for file in random.sample(files, random.choice([len(files), min(len(files), 1)])):
            kind = random.choice(["missing", *requeue_damage.OF_TRACKERS])
            requeue_damage.OF_TRACKERS[kind](file)
            self._tell(f"damage {file.relative_to(self._root)}: {kind}")
            self._model.lose_tracker()
            self._counts["damaged trackers"] += 1

    def _roll_back_to(self):
        if save := self._earlier_save():
            self._roll_back(save)

    def _roll_back(self, target=None, may_die=True):
        model, before, damaged = self._model, self._snapshot(), self._damaged_shards()
        outcomes, is_sound = [target] if target else model.outcomes(), model.is_sound()
        kill = self._random.randint(1, 16) if may_die and self._random.random() < 0.4 else 0
        words = ["--to", target.iteration] if target else []
        status = self._command("rollback", *words, kill=kill)
        self._check_nothing_is_lost(damaged)
        is_unchanged = self._snapshot() == before
        assert is_unchanged or target or not is_sound, "it must leave a sound run alone"
        if status == -signal.SIGKILL:
            model.tips += [target] if target else []
            self._counts["kills in `rollback`"] += 1
        elif status:
            assert {STOP, SCRATCH} & set(outcomes) and is_unchanged, f"expected {outcomes}"
        else:
            found = [model.saves.get(folder, SCRATCH) for folder in model.tracked()]
            assert set(found) <= set(outcomes), f"the trackers lead to {found}, not {outcomes}"
            if not is_unchanged:
                (save,) = found
                model.settle(save)
                self._counts["rollbacks by `rollback`"] += 1
            elif target:
                model.edit_tracker(target)

    def _edit_tracker(self):
        """Its owner knows that both trackers count, and that a non-persistent save would win."""
        model, save = self._model, self._earlier_save()
        if save and save.folder.parent == self._root:
            self._tell(f"edit the trackers to {save}")
            (self._root / TEXT).write_text(f"{save.iteration}\n")
            if (save.folder / "train_state.pt").exists():
                shutil.copy(save.folder / "train_state.pt", self._root / STATE)
            if model.homes[1].exists():
                shutil.rmtree(model.homes[1])
            model.edit_tracker(save)
            model.forget_the_gone()
            self._counts["rollbacks by hand"] += 1

    def _prune(self):
        model, keep = self._model, self._random.randint(1, 3)
        outcomes, is_sound = model.outcomes(), model.is_sound()
        status = self._command("prune", "--keep", keep, "--yes")
        gone = model.forget_the_gone()
        self._tell(f"  removed {gone}")
        is_sound &= (self._root / TEXT).exists()  # Its loss may hide a later checkpoint.
        assert status == 0 or not (is_sound or gone), "it must work, or else remove nothing"
        assert not gone or not set(outcomes) <= set(gone), "the next launch needed that"
        self._counts["prunes"] += bool(gone)

    def _command(self, name, *words, kill=0):
        script = TESTS / "probes" / "file_operations.py"
        done = python(script, self._root, kill, name, self._root, *words)
        said = " ".join((done.stdout + done.stderr).split())
        self._tell(name, *words, f"{kill=}: status {done.returncode}: {said}")
        assert "Traceback" not in said
        return done.returncode

    def _nameable(self):
        """The whole saves whose number means nothing else."""
        names = Counter(each.name for home in self._model.homes for each in home.glob("iter_*"))
        return [save for save in self._model.whole() if names[save.folder.name] == 1]

    def _earlier_save(self):
        """Mostly one of the true line, which leaves a detour behind."""
        saves = [save for save in self._nameable() if save not in self._model.tips]
        weights = [1 if save.detours else 5 for save in saves]
        return self._random.choices(saves, weights)[0] if saves else None

    def _start_anew(self):
        self._tell("start anew in an empty folder")
        shutil.rmtree(self._root)
        self._model = Model(self._root)

    def _damaged_shards(self):
        saves = self._model.saves.values()
        return {save: _shards(save.folder) for save in saves if save.is_whole is False}

    def _check_nothing_is_lost(self, damaged, removed=()):
        """Only the loops' own cleanup of non-persistent checkpoints may remove anything."""
        excused = {self._root / each for each in removed if "/non_persistent/" in each}
        for save in self._model.forget_the_gone():
            assert not save.is_whole or save.folder in excused, f"{save} was whole, and is gone"
        for save, shards in damaged.items():
            kept = map(_shards, save.folder.parent.glob(f"*{save.folder.name}"))
            assert shards in kept or save.folder in excused, f"the damaged {save} is deleted"

    def _snapshot(self):
        return snapshot(self._root)

    def _tell(self, *words):
        self._events.append(" ".join(map(str, words)).replace(f"{self._root}/", ""))


def _details(diary, kind):
    return [detail for _, what, detail in diary if what == kind]


def _shards(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.distcp")}
