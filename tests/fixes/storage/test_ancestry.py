"""The ancestry that a hand-written loop's saves record, and the advice that follows from it."""

import os
import tempfile
from pathlib import Path

import pytest
from support import in_job

from megatron_ckpt_fix.runtime.disk import ancestry

pytestmark = [pytest.mark.job, pytest.mark.release]


@pytest.fixture(scope="module")
def jobs():
    with in_job(__name__, "native") as jobs:
        yield jobs


def in_folder(work):
    def job():
        import toy

        with tempfile.TemporaryDirectory() as root:
            return work(toy, Path(root).resolve())

    return job


def optimizer():
    from megatron.core.dist_checkpointing.mapping import ShardedObject

    return {"opt": ShardedObject("optimizer.state", 0, (1,), (0,))}


def train(toy, root, *names):
    for name in names:
        toy.save(root / name, toy.OLD, extra=optimizer())


def advice(toy, folder):
    os.truncate(folder / "__0_0.distcp", 10)
    return toy.error_of(lambda: toy.load(folder)).replace(f"{folder.parent}/", "")


def parents(root):
    records = {path.parent: ancestry.read(path.parent) for path in root.rglob("ckpt_ancestry.json")}
    return {str(path.relative_to(root)): each and each.parent for path, each in records.items()}


@in_folder
def rolled_back(toy, root):
    train(toy, root, "step_1", "step_2", "step_4", "step_9")
    toy.load(root / "step_2", optimizer())
    train(toy, root, "step_5")
    return advice(toy, root / "step_5"), sorted(os.listdir(root))


def test_the_advice_passes_over_an_abandoned_attempt(jobs):
    (stock, _), (fixed, names) = jobs["rolled_back"]
    assert "step_2" not in stock and fixed.endswith("The newest whole ancestor is step_2")
    assert names == ["step_1", "step_2", "step_4", "step_5", "step_9"]


@in_folder
def with_other_models(toy, root):
    train(toy, root, "actor/1", "critic/1", "actor/2", "critic/2")
    toy.load(root / "actor/2", optimizer())
    toy.load(root / "critic/2", optimizer())
    toy.load(root / "actor/1")  # As a reference model.
    train(toy, root, "actor/3")
    toy.load(root / "actor/1")
    train(toy, root, "actor/4", "actor/4/modelopt_state", "actor/4", "actor/5")
    return parents(root)


def test_other_models_leave_the_ancestry_alone(jobs):
    stock, fixed = jobs["with_other_models"]
    assert [fixed[f"actor/{n}"] for n in (3, 4, 5)] == ["../2", "../3", "../4"]
    assert "actor/4/modelopt_state" not in fixed and stock == {}


@in_folder
def overwritten_by_stock(toy, root):
    train(toy, root, "iter_1", "iter_2")
    config = root / "iter_2/metadata.json"
    config.write_bytes(config.read_bytes().strip())  # Stock writes these two, and not ours.
    with (root / "iter_2/.metadata").open("ab") as index:
        index.write(b" ")
    return advice(toy, root / "iter_2")


def test_a_record_that_stock_has_saved_over_is_not_believed(jobs):
    assert "The ancestry is unknown" in jobs["overwritten_by_stock"][1]
