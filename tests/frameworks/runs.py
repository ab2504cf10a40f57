"""Trains six steps with a save after the third, resumes from another seed, and compares."""

from dataclasses import dataclass, field
from pathlib import Path

from support import REPOSITORY, Jobs, command

STOCK, FIXED = "all", ""
OFFLOAD = {"offload": 1.0, "precision_aware": True}
_PREFIX = "megatron-ckpt-fix: "


@dataclass
class Run:
    job: dict
    folder: str
    error: str = ""
    steps: list = field(default_factory=list)  # For each rank, the digests after each step.
    said: list = field(default_factory=list)
    status: dict = field(default_factory=dict)

    @property
    def lines(self):
        return [text.removeprefix(_PREFIX) for _, text in self.said]

    @property
    def warnings(self):
        return [text.removeprefix(_PREFIX) for level, text in self.said if level == "WARNING"]

    @property
    def verdicts(self):
        return [line for line in self.lines if line.startswith("resume ")]

    def drift_from(self, straight):
        """The components that differ on any rank after any step."""
        assert not self.error, self.error
        differing = set()
        for ours, theirs in zip(self.steps, straight.steps, strict=True):
            assert list(ours) == ["4", "5", "6"]
            for step, state in ours.items():
                differing |= {name for name in state if state[name] != theirs[step][name]}
        return differing


class Runs(Jobs):
    """The runs of one framework. They share its import, and none is made twice."""

    def __init__(self, module, folder, step_folder):
        path = [Path(__file__).parent, REPOSITORY / "examples"]
        super().__init__("in_framework.py", module, folder, path=path)
        self._step_folder = step_folder

    def export(self, disable=STOCK, seed=7, **options):
        """The folder of a checkpoint with weights alone, as a converter writes it."""
        job = {"options": options, "ranks": 1, "seed": seed, "export": True}
        return self._succeed(job | {"disable": disable, "strict": ""}).folder

    def start(self, disable=FIXED, ranks=1, strict="1", missing="", **options):
        job = {"options": options, "ranks": ranks, "seed": 1234, "missing": missing}
        run = self._succeed(job | {"disable": disable, "strict": strict})
        assert len({state["weights"] for state in run.steps[0].values()}) == 6, "it does not train"
        return run

    def resume(self, straight, **changes):
        return self._run(straight.job | {"seed": 4321, "load": straight.folder} | changes)

    def _run(self, job):
        return Run(job, **self[job])

    def _succeed(self, job):
        run = self._run(job)
        assert not run.error, run.error
        return run

    def check_exact(self, **options):
        """In strict mode, so that any warning of ours would end either run."""
        straight = self.start(**options)
        resumed = self.resume(straight)
        assert resumed.drift_from(straight) == set(), resumed.drift_from(straight)
        assert straight.verdicts == straight.warnings == resumed.warnings == [], straight.lines
        starts = [line.partition(": ")[0] for line in resumed.verdicts]
        assert starts == ["resume verified"], resumed.lines
        lines = straight.lines + resumed.lines
        assert not any("not verified" in line for line in lines), lines
        self.check_on_disk(straight)
        return resumed

    def check_another_layout(self, first, second, **options):
        """The default format must resume as `fully_reshardable` does. A layout has `ranks` too."""
        changed = options | second
        ranks = changed.pop("ranks")
        mapped, reference = (
            self.resume(
                self.start(fully=fully, **first, **options),
                ranks=ranks,
                options=changed | {"fully": fully},
            )
            for fully in (False, True)
        )
        assert mapped.drift_from(reference) == set() and mapped.warnings == []
        assert any("is mapped" in line for line in mapped.lines), mapped.lines
        assert [line.partition(": ")[0] for line in mapped.verdicts] == ["resume verified"]

    def check_on_disk(self, run):
        done = command("check", Path(run.folder, self._step_folder))
        assert done.returncode == 0, done.stdout + done.stderr

    def check_drift_on_stock(self, **options):
        stock = self.start(**options | {"disable": STOCK})
        assert stock.steps == self.start(**options).steps
        assert "weights" in self.resume(stock).drift_from(stock)

    def check_lost_moment(self, **options):
        straight = self.start(**options)
        resumed = self.resume(straight, lose_moment=True, strict="")
        assert "weights" in resumed.drift_from(straight)
        assert len(resumed.verdicts) == 1 and resumed.verdicts == resumed.warnings, resumed.lines
        for text in (resumed.verdicts[0], self.resume(straight, lose_moment=True).error):
            assert "resume is not exact" in text and "first moments differ" in text, text
