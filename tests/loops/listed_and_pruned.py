"""`list` and `prune` on the folders that the loops really write. Both loops inherit this."""

import json
import shutil
import subprocess
import sys

import pytest
from chosen_and_deleted import every, iterations


def report(*words):
    command = [sys.executable, "-m", "megatron_ckpt_fix", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


class ListedAndPruned:
    """Needs the fixture `loop`, a `Launches` whose runs have a straight one named "plain"."""

    @pytest.mark.full("it needs runs of its own")
    def test_a_pruned_run_goes_on_exactly(self, loop):
        first = loop.run("by-1", save_interval=1, exit_interval=3)
        again = loop.run(
            "from-1", copy_of=first, ckpt_step=1, save_interval=4, exit_interval=5, **every(5)
        )
        run = shutil.copytree(loop.runs.folder_of(again), loop.runs.folder / "pruned-load")
        rows = {row["iteration"]: row for row in report("list", run)["iterations"]}
        standings = {1: "ancestor", 2: "abandoned", 3: "abandoned", 4: "tracked", 5: "tracked"}
        assert {number: row["standing"] for number, row in rows.items()} == standings
        assert rows[4]["parent"] == {"path": rows[1]["path"], "state": "there"}
        assert rows[5]["parent"]["path"] == rows[4]["path"] and not rows[5]["persistent"]
        assert all(row["optimizer"] and row["health"] == "whole" for row in rows.values())
        assert report("prune", run, "--keep", 1, "--yes")["notes"] == []
        assert (iterations(run), iterations(run / "non_persistent")) == ([4], [5])
        assert loop.is_exact(loop.run("pruned", load=run, **every(5)), "plain", 6)
