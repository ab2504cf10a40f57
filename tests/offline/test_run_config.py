"""`run_config.yaml`: however it is spelled, and wherever it is cut."""

import contextlib

import pytest
import yaml
from commands import findings, refusal, report, run
from states import save

from megatron_ckpt_fix.offline.reader.run_config import read_settings
from megatron_ckpt_fix.offline.workers import isolated
from megatron_ckpt_fix.runtime.errors import Damaged

# In the shape of the real files, with few of their keys.
BRIDGE = """\
_target_: megatron.bridge.training.config.ConfigContainer
checkpoint:
  save: /runs/größe
ddp:
  fp8_param_gather: false
model:
  params_dtype: &id001
    _call_: false
    _target_: torch.bfloat16
  tensor_model_parallel_size: 2
optimizer:
  main_params_dtype: *id001
tokenizer:
  context_parallel_size: 9
train:
  global_batch_size: 4
  train_iters: null
"""
VALIDATION = "validation:\n  eval_iters: 100\n  skip_train: false\n"
MEGATRON_LM = (
    BRIDGE.replace("bridge.training.config.", "training.config.container.Pretrain").replace(
        "  tensor_model", "  transformer:\n    tensor_model"
    )
    + VALIDATION
)
SETTINGS = {
    "fp8_param_gather": False,
    "params_dtype": "torch.bfloat16",
    "tensor_model_parallel_size": 2,
    "main_params_dtype": "torch.bfloat16",
}
SPELLINGS = {
    "Bridge": BRIDGE,
    "Bridge 0.4": BRIDGE.replace("train:\n", "train:\n  skip_train: null\n") + VALIDATION,
    "Megatron-LM": MEGATRON_LM,
    "converted": BRIDGE[: BRIDGE.index("train:")] + "train: null\n",
    "trailing blanks": BRIDGE.replace("\n", "  \n"),
    "comments": "# Edited\n" + BRIDGE.replace("\n", " # why\n\n"),
    "quotes": BRIDGE.replace("torch.bfloat16", "'torch.bfloat16'").replace("model:", '"model":'),
    "a quoted number": BRIDGE.replace(": 2", ': "2"'),
    "Windows": "\ufeff" + BRIDGE.replace("\n", "\r\n"),
    "no last line end": BRIDGE.rstrip(),
    "indented by four": BRIDGE.replace("  ", "    "),
    "braces": yaml.safe_dump(yaml.safe_load(BRIDGE), default_flow_style=True),
}


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "c")


def put(folder, text):
    (folder / "run_config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / "run_config.yaml"


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_settings(folder, name):
    path = put(folder, SPELLINGS[name])
    assert report("inspect", folder)["layout"] == {"tensor": 2}
    assert "they were kept in 16 bits" in report("check", folder)["notes"][0]
    assert findings(folder) == {}
    assert isolated(read_settings, path) == SETTINGS


@pytest.mark.parametrize("name", ["Bridge", "Bridge 0.4", "Megatron-LM"])
def test_every_cut_is_found(tmp_path, name):
    def cuts_that_pass(content):
        found = []
        for end in range(len(content) + 1):
            with contextlib.suppress(Damaged):
                read_settings(put(tmp_path, content[:end]))
                found.append(content[end:])
        return found

    assert isolated(cuts_that_pass, SPELLINGS[name].encode()) == [b"\n", b""]


def test_a_cut_file_fails_check_and_the_rest_is_still_read(folder):
    put(folder, BRIDGE + VALIDATION[: VALIDATION.index("  skip")])
    problem = f"{folder}/run_config.yaml is cut short: its section `validation` has no `skip_train`"
    assert findings(folder) == findings(folder, "--quick") == {"damaged": problem}
    assert report("repair", folder, folder.parent / "out")["output"] is None
    found = report("inspect", folder)
    assert (found["iteration"], found["notes"]) == (100, [problem])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model:\n  a: 1\n b: 2\n", "is damaged in line 3"),
        ("model: 2024-13-45\n", "month must be"),
        ("model: " + "9" * 5000, "is damaged"),
        ("model: !!bool maybe\n", "is damaged"),
        ("model: 1\n\0\0\0", "is damaged"),
        ("- model\n", "holds no settings"),
        (BRIDGE.encode("utf-16"), "UTF-8"),
    ],
    ids=range(7),
)
def test_what_the_loops_cannot_read_is_damaged(folder, text, words):
    put(folder, text)
    assert words in findings(folder, "--quick")["damaged"]


def test_another_programs_file_of_that_name_is_no_finding(folder):
    put(folder, "_target_: my.Trainer\nepochs: 3")
    assert findings(folder) == {}


def test_no_tag_is_constructed(folder):
    ran = folder / "ran"
    put(folder, BRIDGE.replace("/runs/größe", f"!!python/object/apply:os.mkdir [{ran}]"))
    assert report("inspect", folder)["layout"] == {"tensor": 2} and not ran.exists()


def test_depth_and_aliases_are_bounded(folder):
    put(folder, "- " * 200_000)
    assert "run_config.yaml is nested deeper than the limit" in refusal("check", folder)
    levels = "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(80))
    path = put(folder, "model:\n  size: 2\n  a0: &a0 {a: 1}\n" + levels)
    assert isolated(read_settings, path) == {"size": 2}
    put(folder, path.read_text().replace("[", "{<<: [").replace("]", "]}"))
    status, _, err = run("check", folder)  # Only some releases of PyYAML multiply merged keys.
    assert status == 0 or (status == 2 and "run_config.yaml is garbled, or" in err)
