"""examples/requeue.sbatch under bash, with stand-ins for Slurm's commands."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGUSR1

import pytest
from support import REPOSITORY, TESTS

SCRIPT = REPOSITORY / "examples" / "requeue.sbatch"
REQUEUE = "scontrol requeue Incomplete 7"
STAND_INS = {
    "srun": 'shift; SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NTASKS=4 exec "$@"',
    "scontrol": 'if [ $1 = show ]; then echo localhost; echo b; else echo scontrol "$@" >>log; fi',
    "scancel": 'echo scancel "$@" >>log; kill -TERM "$(cat rank)"',
}
UNTIL_A_SIGNAL = "trap '{}' TERM; echo $$ >new; mv new rank; while [ -e rank ]; do sleep 0.02; done"


class Cluster:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "a run"
        for name, text in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/bash\n{text}\n")
            (folder / name).chmod(0o755)

    def start(self, rank, **variables):
        path = os.pathsep.join(map(str, [self.folder, Path(sys.executable).parent, os.defpath]))
        slurm = {"PATH": path, "SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "nodes"}
        (self.folder / "log").write_text("")
        with (self.folder / "output").open("w") as output:
            return subprocess.Popen(
                ["bash", SCRIPT, self.run, "bash", "-c", rank],
                env=slurm | variables,
                cwd=self.folder,
                stdout=output,
                stderr=output,
            )

    def launch(self, rank, **variables):
        return self.start(rank, **variables).wait(60), self.log()

    def reach_the_time_limit(self, on_signal, **variables):
        job, end = self.start(UNTIL_A_SIGNAL.format(on_signal), **variables), time.monotonic() + 60
        while not (self.folder / "rank").exists() and time.monotonic() < end:
            time.sleep(0.01)
        job.send_signal(SIGUSR1)
        try:
            return job.wait(60), self.log()
        finally:
            (self.folder / "rank").unlink()

    def log(self):
        return (self.folder / "log").read_text().splitlines()

    def said(self):
        return (self.folder / "output").read_text()

    def save(self, *iterations, damaged=()):
        for age, iteration in enumerate(iterations):
            folder = self.run / f"iter_{iteration:07}"
            shutil.copytree(TESTS / "samples" / "sidecar-v1", folder)
            if iteration in damaged:
                (folder / "__0_0.distcp").write_bytes(b"")
            for path in (folder, *folder.iterdir()):
                os.utime(path, (1e9 + age, 1e9 + age))
        (self.run / "latest_checkpointed_iteration.txt").write_text(str(iterations[-1]))


@pytest.fixture
def cluster(tmp_path):
    return Cluster(tmp_path)


def test_a_rank_gets_its_place_and_the_variable_and_its_end_is_the_jobs(cluster):
    rank = "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MEGATRON_CKPT_FIX_RECOVER >>log"
    assert cluster.launch(rank) == (0, ["3 1 4 localhost 1"])


def test_the_time_limit_lets_the_ranks_save_before_the_requeue(cluster):
    found = cluster.reach_the_time_limit("sleep 0.3; echo saved >>log; exit 0")
    assert found == (0, ["scancel --signal=TERM 7", "saved", REQUEUE])


def test_a_save_that_hangs_does_not_cost_the_requeue(cluster):
    found = cluster.reach_the_time_limit("", SAVE_SECONDS="0.2")
    assert found == (0, ["scancel --signal=TERM 7", REQUEUE])


def test_failures_in_a_row_are_bounded(cluster):
    assert [cluster.launch("exit 9") for _ in range(2)] == [(0, [REQUEUE])] * 2
    cluster.reach_the_time_limit("exit 0")
    assert [cluster.launch("exit 9") for _ in range(3)] == [(0, [REQUEUE])] * 2 + [(1, [])]
    assert "not requeued: it has failed 3 times in a row" in cluster.said()


def test_restarts_are_bounded(cluster):
    assert cluster.launch("exit 9", SLURM_RESTART_COUNT="99") == (0, [REQUEUE])
    assert cluster.launch("exit 9", SLURM_RESTART_COUNT="100") == (1, [])
    assert "not requeued: it has restarted 100 times" in cluster.said()


def test_a_failure_is_requeued_only_if_something_whole_is_left(cluster):
    cluster.save(1, 2, damaged=[2])
    assert cluster.launch("exit 1") == (0, [REQUEUE])
    (cluster.run / "iter_0000001" / "__0_0.distcp").unlink()
    assert cluster.launch("exit 1") == (1, [])
    assert "not requeued: there is no checkpoint to resume from" in cluster.said()


def test_a_failure_before_the_first_save_is_requeued(cluster):
    cluster.run.mkdir()
    assert cluster.launch("echo trained >>log; exit 1", ROLLBACK="1", KEEP="1") == (
        0,
        ["trained", REQUEUE],
    )


def test_another_framework_starts_on_a_whole_checkpoint_or_not_at_all(cluster):
    cluster.save(1, 2, damaged=[2])
    assert cluster.launch("cat */latest_*.txt >>log", ROLLBACK="1") == (0, ["1"])
    (cluster.run / "iter_0000001" / "__0_0.distcp").unlink()
    assert cluster.launch("echo trained >>log", ROLLBACK="1") == (1, [])


def test_old_checkpoints_are_pruned_only_on_request(cluster):
    cluster.save(1, 2, 3)
    rank = "ls 'a run' | grep ^iter_ >>log"
    assert cluster.launch(rank) == (0, ["iter_0000001", "iter_0000002", "iter_0000003"])
    assert cluster.launch(rank, KEEP="2") == (0, ["iter_0000002", "iter_0000003"])


def test_the_page_shows_this_script():
    assert f"```bash\n{SCRIPT.read_text()}```" in (REPOSITORY / "docs" / "requeue.md").read_text()
