"""Launches of either loop with options of one spelling, for tests that plan their own runs."""

import shutil

from resumes import FIXED

# Bridge's section for each option that is not in `checkpoint`.
_SECTIONS = {"rerun_mode": "rerun_state_machine", "exit_interval": "train", "train_iters": "train"}


class Launches:
    def __init__(self, runs, is_bridge):
        self.runs, self.is_bridge = runs, is_bridge

    def run(self, label, *words, disable=FIXED, ranks=1, habit=None, copy_of=None, **options):
        """It saves into the folder of its label, and resumes from there if that is a copy."""
        folder = self.runs.folder / label
        if copy_of:
            if not folder.exists():
                shutil.copytree(self.runs.folder_of(copy_of), folder, symlinks=True)
            options["load"] = folder
        if label not in self.runs:
            spelled = [word for each in options.items() for word in self._spell(*each)]
            self.runs.save(label, disable, *words, *spelled, ranks=ranks, habit=habit)
        self.runs.result(label)
        return label

    def steps(self, label):
        """For each rank, its state after each step that it has run."""
        return [rank["steps"] for rank in self.runs.ranks(label)]

    def is_exact(self, label, straight, first):
        """Whether it has run from step `first` on, as the straight run did."""
        return self.steps(label) == [steps[first - 1 :] for steps in self.steps(straight)]

    def _spell(self, name, value):
        if self.is_bridge:
            value = value if isinstance(value, int) else str(value)
            return [f"{_SECTIONS.get(name, 'checkpoint')}.{name}={value!r}"]
        return [f"--{name.replace('_', '-')}", str(value)]
