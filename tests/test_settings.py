"""The import and its variables, in fresh interpreters."""

import json

import pytest
from support import command, python

from megatron_ckpt_fix.fixes import FIXES

STATUS = "import json, megatron_ckpt_fix as m; print(json.dumps(m.status()))"
IMPORT_FORK = "import megatron_ckpt_fix, megatron.core.optimizer.distrib_optimizer"


@pytest.fixture
def fork(tmp_path):
    """A Megatron so different that no anchor matches."""
    folder = tmp_path / "megatron" / "core" / "optimizer"
    folder.mkdir(parents=True)
    for file in ("../../__init__.py", "../__init__.py", "__init__.py", "distrib_optimizer.py"):
        (folder / file).touch()
    (folder.parent / "dist_checkpointing").mkdir()
    sign_of_age = "def load_content_metadata(): pass\n"  # A release that is too old lacks it.
    (folder.parent / "dist_checkpointing/serialization.py").write_text(sign_of_age)
    return [tmp_path]


def test_the_import_loads_nothing_heavy():
    done = python("-c", "import sys, megatron_ckpt_fix; print(*sys.modules)")
    assert "megatron_ckpt_fix" in done.stdout.split()
    assert not {"torch", "megatron", "rich", "ast", "logging"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("value", "disabled"),
    [
        ("", set()),
        (
            " Shared-Step-Tensor ,,offload-step-reset\r\n",
            {"shared-step-tensor", "offload-step-reset"},
        ),
        (" ALL ", {fix.name for fix in FIXES}),
    ],
)
def test_disable(value, disabled):
    states = json.loads(python("-c", STATUS, MEGATRON_CKPT_FIX_DISABLE=value).stdout)
    assert states == {f.name: "disabled" if f.name in disabled else "pending" for f in FIXES}


@pytest.mark.parametrize(
    ("variable", "value", "hint"),
    [
        ("MEGATRON_CKPT_FIX_DISABLE", "all,shared_step_tensor", "Did you mean shared-step-tensor?"),
        ("MEGATRON_CKPT_FIX_STRICT", "maybe", "use 1 or 0"),
        ("MEGATRON_CKPT_FIX_ALLOW_MISSING", "1", "not a list of key patterns"),
        ("MEGATRON_CKPT_FIX_ALLOW_MISSING", "head.weight head.bias", "separated by commas"),
    ],
)
def test_a_bad_value_is_an_error_and_one_line_in_a_command(variable, value, hint):
    imported = python("-c", "import megatron_ckpt_fix", **{variable: value})
    assert f"CheckpointFixError: {variable}" in imported.stderr and hint in imported.stderr
    done = command("doctor", **{variable: value})
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1 and hint in done.stderr


@pytest.mark.parametrize("value", ["1", "true", " Yes", "ON"])
def test_strict_turns_the_warning_into_an_error(value, fork):
    done = python("-c", IMPORT_FORK, path=fork, MEGATRON_CKPT_FIX_STRICT=value, RANK="3")
    assert "CheckpointFixError: fix native-adam-empty-template is unrecognised" in done.stderr


@pytest.mark.parametrize(("rank", "warnings"), [("0", 1), ("1", 0)])
def test_only_rank_0_warns(rank, warnings, fork):
    done = python("-c", IMPORT_FORK, path=fork, MEGATRON_CKPT_FIX_STRICT="0", RANK=rank)
    assert done.returncode == 0
    assert done.stderr.count("fix shared-step-tensor is unrecognised") == warnings


def test_a_disabled_fix_is_no_problem_even_in_strict_mode(fork):
    variables = {"MEGATRON_CKPT_FIX_STRICT": "1", "MEGATRON_CKPT_FIX_DISABLE": "all"}
    done = python("-c", IMPORT_FORK, path=fork, **variables)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_reports_problems_even_in_strict_mode(fork):
    done = command("doctor", "--json", path=fork, MEGATRON_CKPT_FIX_STRICT="1")
    assert done.returncode == 1
    assert json.loads(done.stdout)["fixes"]["shared-step-tensor"] == "unrecognised"


@pytest.mark.parametrize(
    ("cached", "version", "warned"),
    [(True, "0.6.0", True), (True, "0.7.0", False), (False, "0.6.0", False)],
)
def test_doctor_warns_of_stale_handles(cached, version, warned, fork):
    strategies = fork[0] / "megatron/core/dist_checkpointing/strategies"
    strategies.mkdir(parents=True)
    for file in ("../__init__.py", "__init__.py"):
        (strategies / file).touch()
    (strategies / "torch.py").write_text("use_cached_data_structure = 1" if cached else "")
    package = fork[0] / f"nvidia_resiliency_ext-{version}.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Name: nvidia-resiliency-ext\nVersion: {version}\n")
    warnings = json.loads(command("doctor", "--json", path=fork).stdout)["warnings"]
    assert [w.split(":")[0] for w in warnings] == (["async-save-stale-handles"] if warned else [])
