"""Paths as users give them, and input that is wrong or past the limits."""

import io
import json
import os
import pickle
import resource
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
from commands import findings, refusal, report, run
from hypothesis import given, settings
from hypothesis import strategies as st
from states import MASTER, common, save, seal, tensors
from support import TESTS, python

from megatron_ckpt_fix.offline import limits
from tools.synthetic import write

TRACKER = "latest_checkpointed_iteration.txt"


def each_command(folder):
    out = folder.parent / "repaired"
    return [
        ("inspect", folder),
        ("check", folder),
        ("diff", folder, folder),
        ("repair", folder, out),
    ]


def put_pickle(path, content):
    """In an archive whose CRCs are right, so that the pickle is what gets read."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/data/0", bytes(64))


@pytest.mark.parametrize("typed", [b"100", b"\xef\xbb\xbf 0100\r\n", "100".encode("utf-16")])
def test_a_parent_through_links(tmp_path, typed):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / TRACKER).write_bytes(typed)
    (tmp_path / "run/iter_0000100").symlink_to(save(tmp_path / "elsewhere"))
    (tmp_path / "latest").symlink_to(tmp_path / "run")
    for words in each_command(tmp_path / "latest"):
        found = report(*words)
        assert (found["status"], found.get("path", found.get("a"))) == (
            0,
            str(tmp_path / "elsewhere"),
        )


def test_trackers(tmp_path):
    save(tmp_path / "release")
    save(tmp_path / "iter_0000100")
    assert "holds iterations, but no latest_" in refusal("check", tmp_path)
    for text, words in (
        ("", "is empty"),
        ("x", "holds 'x'"),
        ("7", "iter_0000007, which is missing"),
    ):
        (tmp_path / TRACKER).write_text(text)
        assert words in findings(tmp_path)["damaged"] and words in refusal("inspect", tmp_path)
    (tmp_path / TRACKER).write_text("release")
    assert report("check", tmp_path)["path"].endswith("release")
    torch.save({"step": torch.tensor(100)}, tmp_path / "latest_train_state.pt")
    found = report("check", tmp_path)
    assert found["path"].endswith("iter_0000100") and "names release" in found["notes"][0]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "is not a checkpoint"),
        ({"mp_rank_00/model_optim_rng.pt": ""}, "legacy `torch` format"),
        ({"metadata.json": '{"sharded_backend": "zarr"}'}, "'zarr' format"),
        ({".metadata": "", "__0_0.distcp": ""}, "plain torch.distributed.checkpoint"),
        ({"config.json": "", "model.safetensors": ""}, "a Hugging Face model"),
        ({"mp_rank_00_model_states.pt": ""}, "a DeepSpeed checkpoint"),
    ],
)
def test_other_formats_are_named(tmp_path, files, words):
    (tmp_path / "c").mkdir()
    for name, text in files.items():
        (tmp_path / "c" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "c" / name).write_text(text)
    for command in each_command(tmp_path / "c"):
        assert words in refusal(*command)


def test_paths_that_are_no_folder(tmp_path):
    folder = save(tmp_path / "c")
    assert "is a file" in refusal("inspect", folder / "common.pt")
    assert "does not exist" in refusal("diff", folder, tmp_path / "typo")
    assert "not a path on a file system" in refusal("check", "s3://bucket/run")
    assert "not a path" in refusal("check", "")


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "metadata.json", "ckpt_fix.json"])
def test_a_pipe_is_not_waited_for(tmp_path, name):
    folder = seal(save(tmp_path / "c"))
    (folder / name).unlink()
    os.mkfifo(folder / name)
    assert "is not a file" in findings(folder)["damaged"]


def test_names_that_leave_the_folder(tmp_path):
    folder = save(tmp_path / "c")
    (folder / "integrity.json").write_text(json.dumps({"files": {"../x": ""}}))
    assert "outside its folder" in findings(folder)["damaged"]
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(index.replace(b"__1_0.distcp", b"../_0.distcp"))
    assert "outside its folder" in refusal("inspect", folder)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickles_code_is_named_and_never_run(tmp_path):
    touch, nested = Touch(tmp_path / "ran"), pickle.dumps(io.StringIO())
    extra = {"x._extra_state/shard_0_1": torch.tensor(list(nested), dtype=torch.uint8)}
    folder = write(tmp_path / "c", {k: [v] for k, v in extra.items()} | {"o": touch}, {"v": touch})
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.planner_data = touch
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    assert [report(*words)["status"] for words in each_command(folder)] == [0] * 4
    assert {"posix.mkdir", "_io.StringIO"} <= set(report("inspect", folder)["classes"])
    assert not touch.path.exists()


def test_text_from_a_checkpoint_is_printed_as_text(tmp_path):
    key = "[red]\x1b[2J\n\udc80"
    a, b = write(tmp_path / "a", {key: torch.tensor([torch.nan])}), write(tmp_path / "b", {"w": 1})
    for words in (("inspect", a, "--keys", "*"), ("check", a), ("diff", a, b)):
        assert r"[red]\x1b[2J\n\udc80" in run(*words)[1]


def test_keys(tmp_path):
    folder = save(tmp_path / "c")
    (found,) = report("inspect", folder, "--keys", "*.param")["tensors"]
    assert found.pop("bytes") > 96 * 64 * 4
    assert found == {"key": MASTER, "dtype": "float32", "shape": [96, 64], "chunks": 2}
    assert len(report("inspect", folder, "--keys", "optimizer")["tensors"]) == 3
    assert run("inspect", folder, "--keys", "none")[0] == 1


def test_the_layout_comes_from_the_arguments_or_the_run_config(tmp_path):
    folder = save(tmp_path / "c", shared=common(tensor_model_parallel_size=4))
    config = "model:\n  pipeline_model_parallel_size: 2\ntokenizer:\n  context_parallel_size: 9\n"
    (folder / "run_config.yaml").write_text(config)
    assert report("inspect", folder)["layout"] == {"tensor": 4, "pipeline": 2}


DOUBLED = b")" + b"2\x86" * 60  # A tuple that holds the one before it twice.
PAST_THE_LIMITS = {
    "deep lists": (b"]" * 5000 + b"a" * 4999, "deeper than the limit of 100"),
    "a deep key": (b"})" + b"\x85" * 1_000_000 + b"Ns", "deeper than the limit"),
    "shared parts": (DOUBLED, "more values than the limit"),
    "shared parts in a large pickle": (
        pickle.dumps("x" * 200_000, 2)[2:-1] + DOUBLED,
        "more values than the limit of 600,0",
    ),
    "a huge memo": (b"Nr\xff\xff\xff\x7f", "more memory than the limit"),
    "a huge length": (b"\x8e" + (2**40).to_bytes(8, "little"), "more memory than the limit"),
    "an endless key": (b"}" + DOUBLED + b"Ns", "longer to read"),
}


@pytest.mark.parametrize("case", PAST_THE_LIMITS)
def test_past_the_limits_under_a_memory_cap(tmp_path, case):
    content, words = PAST_THE_LIMITS[case]
    folder = save(tmp_path / "c")
    put_pickle(folder / "common.pt", b"\x80\x04" + content + b".")
    done = subprocess.run(
        [sys.executable, "-m", "megatron_ckpt_fix", "check", folder],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30)),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "common.pt" in done.stderr and words in done.stderr


@pytest.mark.parametrize(
    ("name", "limit"), [(".metadata", limits.INDEX_BYTES), ("metadata.json", limits.TEXT_BYTES)]
)
def test_a_file_past_its_limit_is_not_read(tmp_path, name, limit):
    folder = seal(save(tmp_path / "c"))
    os.truncate(folder / name, limit + 1)
    assert f"the limit is {limit:,}" in refusal("inspect", folder)


def test_a_pickle_past_its_limit_is_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_BYTES", 10_000)
    folder = save(tmp_path / "c", shared=common(text="x" * 10_000))
    assert "the limit is 10,000" in refusal("check", folder)


def test_a_tensor_that_repeats_its_bytes_without_end(tmp_path):
    folder = write(tmp_path / "c", {"w": torch.ones(1).expand(2**50)})
    assert "repeats its bytes" in refusal("check", folder)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save(tmp_path_factory.mktemp("small") / "c", tensors(shape=(2, 2)), extra={"a": [1.5]})


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)))
@given(data=st.data())
@pytest.mark.full("the other tests here garble chosen places")
def test_garbled_files_never_give_a_traceback_or_a_false_pass(tmp_path_factory, small, data):
    copy = shutil.copytree(small, tmp_path_factory.mktemp("fuzz") / "c")
    name = data.draw(st.sampled_from([".metadata", "__0_0.distcp", "common.pt", "its pickle"]))
    inner = zipfile.ZipFile(copy / "common.pt").read("common/data.pkl")
    content = bytearray(inner if name == "its pickle" else (copy / name).read_bytes())
    random = data.draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        content[random.randrange(len(content))] = random.randrange(256)
    if name == "its pickle":
        put_pickle(copy / "common.pt", content)
    else:
        (copy / name).write_bytes(content)
    statuses = [
        run(*words)[0] for words in (("inspect", copy), ("check", copy), ("diff", small, copy))
    ]
    assert set(statuses) <= {0, 1, 2}
    if name in ("__0_0.distcp", "common.pt") and statuses[1] == 0:
        assert statuses[2] == 0, "check passed a change that diff sees"


def test_neither_torch_nor_megatron_is_imported(tmp_path):
    for name in ("torch", "megatron"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    folder = shutil.copytree(TESTS / "samples/sidecar-v1", tmp_path / "c")
    for words in each_command(folder):
        done = python("-m", "megatron_ckpt_fix", *words, path=[tmp_path])
        assert (done.returncode, done.stderr) == (0, "")
