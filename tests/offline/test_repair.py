"""`repair`: what it mends, what it refuses, and that its input stays as it was."""

import io
import os
import shutil
import zipfile

import pytest
import torch
from commands import differences, findings, refusal, report, run
from states import BUCKET, MASTER, MEAN, bucket, common, flip, random, save, seal, stale, tensors
from support import TESTS, snapshot

from megatron_ckpt_fix.offline import repair as repairing
from megatron_ckpt_fix.runtime.disk.torch_zip import archives
from tools.synthetic import Piece, Sharded, write


def repaired(source, out):
    before = snapshot(source)
    found = report("repair", source, out)
    assert snapshot(source) == before
    assert not list(out.parent.glob(".ckpt-fix.*"))
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_stale_weights_are_rebuilt_and_the_checksums_follow(tmp_path, dtype):
    out = tmp_path / "out"
    found = repaired(seal(save(tmp_path / "c", stale(dtype))), out)
    assert (found["status"], len(found["repaired"])) == (0, 1)
    assert differences(out, save(tmp_path / "healthy", tensors(dtype))) == {}
    assert findings(out) == {} and report("inspect", out)["sidecar"]
    content = (out / "__1_0.distcp").read_bytes()
    *_, second, first = archives(io.BytesIO(content), len(content))
    assert zipfile.ZipFile(io.BytesIO(content[first.start : second.start])).testzip() is None


def test_a_bucket_at_a_real_learning_rate(tmp_path):
    """Most weights then survive an update, and the norms are nearly alike."""
    masters = [random(40_000, seed=n) for n in range(4)] + [
        1 + random(1024, seed=n) / 8 for n in range(4)
    ]
    means = [random(len(master), seed=9 + n) for n, master in enumerate(masters)]
    state = {BUCKET + "param": bucket(masters, 3), BUCKET + "exp_avg": bucket(means, 3)}
    state[BUCKET + "exp_avg_sq"] = bucket([mean**2 for mean in means], 3)
    earlier = [master + 1e-4 * mean.sign() for master, mean in zip(masters, means, strict=True)]
    source, healthy = (
        write(
            tmp_path / name, state | {f"w{n}": w.bfloat16() for n, w in enumerate(each)}, common()
        )
        for name, each in (("stale", earlier), ("healthy", masters))
    )
    assert len(differences(source, healthy)) == 8
    assert repaired(source, tmp_path / "out")["status"] == 0
    assert differences(tmp_path / "out", healthy) == {}


def test_weights_that_cannot_be_told_apart_are_not_guessed(tmp_path):
    base = random(512)
    masters = [base + random(512, seed=n) / 20 for n in (1, 2)]
    weights = {f"w{n}": (base + random(512, seed=n) / 20).bfloat16() for n in (3, 4)}
    source = write(tmp_path / "c", weights | {BUCKET + "param": bucket(masters, 1)})
    found = repaired(source, tmp_path / "out")
    assert (found["status"], found["findings"][0]["kind"]) == (1, "masters-disagree")
    assert differences(source, tmp_path / "out") == {}


def test_optimizer_classes_go_and_all_else_stays(tmp_path):
    classes = {"cpu_optimizer_cls": torch.optim.AdamW, "gpu_optimizer_cls": torch.optim.AdamW}
    source, out = seal(save(tmp_path / "c", shared=common() | classes)), tmp_path / "out"
    with pytest.raises(Exception, match="Weights only load failed"):
        torch.load(source / "common.pt", weights_only=True)
    assert list(findings(source)) == ["optimizer-classes"]
    assert repaired(source, out)["status"] == 0
    with torch.serialization.safe_globals([type(common()["args"])]):
        loaded = torch.load(out / "common.pt", weights_only=True)
    assert loaded == common() | dict.fromkeys(classes, "torch.optim.adamw.AdamW")


def test_leftovers_go_and_the_users_files_stay(tmp_path):
    source = save(tmp_path / "c", **{"common_state/shard_0_1": common()})
    (source / ".ckpt-fix.staging-1").mkdir()
    (source / "tokenizer").mkdir()
    for name in ("__9_0.distcp", ".ckpt-fix.staging-1/x", "tokenizer/vocabulary"):
        (source / name).write_text(name)
    assert repaired(source, tmp_path / "out")["status"] == 0
    gone = set(os.listdir(source)) - set(os.listdir(tmp_path / "out"))
    assert gone == {"common.pt", "__9_0.distcp", ".ckpt-fix.staging-1"}
    assert differences(source, tmp_path / "out") == {}


def test_an_interrupted_save_is_finished_in_the_copy(tmp_path):
    found = repaired(TESTS / "samples/interrupted-v1", tmp_path / "out")
    assert (found["status"], found["repaired"]) == (0, ["Finished an interrupted save."])
    assert findings(tmp_path / "out") == {}


def test_links_in_the_input_do_not_lead_a_change_into_it(tmp_path):
    real, source = save(tmp_path / "real", stale()), tmp_path / "linked"
    shutil.copytree(real, source, copy_function=os.symlink)
    assert repaired(source, tmp_path / "out")["repaired"]
    assert list(findings(real)) == ["stale-weights"]
    (source / "loop").symlink_to(tmp_path)
    assert "links to a folder that holds it" in refusal("repair", source, tmp_path / "again")


def test_a_parent_gives_a_load_path(tmp_path):
    for iteration in (50, 100):
        save(tmp_path / f"run/iter_{iteration:07}", stale())
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("100\r\n")
    torch.save({"step": torch.tensor(100)}, tmp_path / "run/latest_train_state.pt")
    found = repaired(tmp_path / "run", tmp_path / "out")
    assert found["status"] == 0 and found["notes"][0].endswith("not copied: iter_0000050.")
    expected = ["iter_0000100", "latest_checkpointed_iteration.txt", "latest_train_state.pt"]
    assert sorted(os.listdir(tmp_path / "out")) == expected
    assert findings(tmp_path / "out") == {}


def test_it_says_what_it_cannot_recover(tmp_path):
    source = save(tmp_path / "c", stale(), common(iteration=500))
    status, out, _ = run("repair", source, tmp_path / "out")
    assert status == 1 and "Rebuilt stale weights" in out and "recovered:\nstep-far" in out


@pytest.mark.parametrize("doubt", ["newer weights", "no direction", "a NaN", "two steps"])
def test_weights_are_kept_unless_the_last_update_explains_them(tmp_path, doubt):
    state = stale(by=-1e-3 if doubt == "newer weights" else 1e-3)
    if doubt == "no direction":
        state[MEAN] = random(96, 64, seed=5)
    if doubt == "a NaN":
        state[MASTER][-1, -1] = torch.nan
    source = save(tmp_path / "c", state, common((100, 99) if doubt == "two steps" else (100,)))
    found = repaired(source, tmp_path / "out")
    assert found["findings"][-1]["kind"] == "masters-disagree"
    assert differences(source, tmp_path / "out") == {}


def test_a_parameter_that_started_at_zero_is_rebuilt_too(tmp_path):
    state = tensors()
    state[MASTER] = -2e-4 * state[MEAN].sign()
    state["w"] = (state[MASTER] / 4).bfloat16()
    assert repaired(save(tmp_path / "c", state), tmp_path / "out")["status"] == 0


def test_many_large_weights_of_one_size(tmp_path):
    masters = [random(65_600, seed=n) for n in range(34)]
    pieces = [Piece((65_600 * n,), master) for n, master in enumerate(masters)]
    line = Sharded((65_600 * 34,), pieces)
    state = {f"w{n}": (1.01 * master).bfloat16() for n, master in enumerate(masters)}
    state |= {BUCKET + "param": line, BUCKET + "momentum_buffer": line}
    assert repaired(write(tmp_path / "c", state), tmp_path / "out")["status"] == 0
    healthy = state | {f"w{n}": master.bfloat16() for n, master in enumerate(masters)}
    assert differences(tmp_path / "out", write(tmp_path / "healthy", healthy)) == {}


def test_it_refuses_to_run_on_several_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in refusal("repair", save(tmp_path / "c"), tmp_path / "out")


def test_damage_is_not_copied(tmp_path):
    source = save(tmp_path / "c", stale())
    flip(source / "__1_0.distcp", 3001)
    found = repaired(source, tmp_path / "out")
    assert (found["status"], found["output"], os.listdir(tmp_path)) == (1, None, ["c"])
    assert found["findings"][0]["problem"].startswith(str(source / "__1_0.distcp"))


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("c", "exists already"),
        ("empty", "exists already"),
        ("dangling", "exists already"),
        ("c/inside", "inside the input"),
        ("no/such", "does not exist"),
    ],
)
def test_it_never_overwrites(tmp_path, out, words):
    source = save(tmp_path / "c")
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    before = snapshot(source), sorted(os.listdir(tmp_path))
    assert words in refusal("repair", source, tmp_path / out)
    assert (snapshot(source), sorted(os.listdir(tmp_path))) == before


def test_a_result_that_fails_its_check_is_not_published(tmp_path, monkeypatch):
    def spoil(checkpoint, link):
        flip(checkpoint.folder / link.weight.file, 3001)

    monkeypatch.setattr(repairing, "rebuild_weight", spoil)
    assert "fails its check" in refusal("repair", save(tmp_path / "c", stale()), tmp_path / "out")
    assert os.listdir(tmp_path) == ["c"]
