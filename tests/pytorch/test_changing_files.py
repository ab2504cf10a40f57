"""Loads through links, and of files that are saved over meanwhile."""

import itertools
import os
import shutil
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from plain_jobs import LAYOUTS, new_job, on_ranks, save, snapshot

from megatron_ckpt_fix import CheckpointFixError, pytorch

pytestmark = pytest.mark.job


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_may_be_a_link_to_a_bare_name(layout, tmp_path):
    def work():
        expected, job = save(folder := tmp_path / "snapshot", layout=layout), new_job()
        for number, file in enumerate(list(folder.iterdir())):
            file.symlink_to(file.rename(tmp_path / f"blob{number}"))
        pytorch.load(folder, **job.parts)
        assert snapshot(job) == expected
        if layout == "full":
            pytorch.load(
                folder / "model.safetensors", (other := new_job()).model, weights_only=True
            )
            assert snapshot(other)["block.0.weight"] == expected["block.0.weight"]

    on_ranks(1, work)


@pytest.mark.parametrize("layout", [*LAYOUTS, "another program's"])
def test_all_ranks_read_one_save_or_say_that_it_changed(layout, tmp_path):
    def make(value):
        model = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(model.weight, value)
        return model

    def write(folder, value):
        if layout in LAYOUTS:
            pytorch.save(folder, make(value), extra={"seed": value}, config=value, layout=layout)
        elif dist.get_rank() == 0:
            folder.mkdir()
            safetensors.torch.save_file(make(value).state_dict(), folder / "model.safetensors")
            torch.save({"seed": value}, folder / "seed.pth")
            for file in folder.iterdir():
                os.utime(file, (value, value))

    def outcome_at(moment):
        """Rank 1 meets the save before the file that it opens at that moment."""
        folder, opened, model = tmp_path / f"at{moment}", itertools.count(), make(0)

        def on_open(event, arguments):
            is_ours = event == "open" and str(arguments[0]).startswith(f"{folder}/")
            for file in (tmp_path / "2").iterdir() if is_ours and next(opened) == moment else ():
                os.replace(shutil.copy2(file, tmp_path / "next"), folder / file.name)

        if dist.get_rank() == 1:
            shutil.copytree(tmp_path / "1", folder)
            sys.addaudithook(on_open)
        dist.barrier()
        try:
            restored = pytorch.load(folder, model)
            found = {restored.extra["seed"], restored.config, model.weight[0, 0].item()} - {None}
        except CheckpointFixError as error:
            # Rank 0 may come and go while the files are half replaced, and see no change itself.
            is_noticed = "changed while" in str(error) or "from another save" in str(error)
            found = {"changed" if is_noticed else str(error)}
        both = [None, None]
        dist.all_gather_object(both, (found, next(opened) > moment))
        return both[1][1] and frozenset(both[0][0] | both[1][0])

    def work():
        for value in (1, 2):
            write(tmp_path / str(value), value)
        dist.barrier()
        return set(itertools.takewhile(bool, map(outcome_at, itertools.count())))

    outcomes = on_ranks(2, work)[0]
    assert {"changed"} in outcomes and all(len(each) == 1 for each in outcomes), outcomes
    assert set().union(*outcomes) <= {1, 2, "changed"}
