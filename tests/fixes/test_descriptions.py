"""What each fix says of itself is true, and `make fix` can follow it."""

import re

import pytest
from expectations import WITNESSES
from support import REPOSITORY, python

from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
from tools import fix as make_fix
from tools.sources import tree_at
from tools.tables import REPORT

BY_NAME = {fix.name: fix for fix in FIXES}
each_fix = pytest.mark.parametrize("fix", FIXES, ids=BY_NAME)


@each_fix
def test_the_title_is_one_sentence(fix):
    assert fix.title[0].isupper() and len(fix.title.split()) >= 3
    assert not re.search(r"[.!?]\s|\n", fix.title)


def test_the_table_can_link_every_report():
    assert [each for fix in FIXES for each in fix.reports if not REPORT.fullmatch(each)] == []


@each_fix
def test_a_real_scenario_or_test_shows_the_fault(fix):
    if fix.shown_by.startswith("test_"):
        assert make_fix.tests_named(fix.shown_by) and fix.name not in WITNESSES
    else:
        assert fix.shown_by in SCENARIOS and fix.shown_by == WITNESSES[fix.name][0]
    assert make_fix.witness(fix)


@pytest.mark.parametrize(
    ("fix", "where"),
    [
        ("shared-step-tensor", "megatron-core 0.16.1"),
        ("dtype-key-rename", "megatron-core 0.20.1"),
        ("legacy-files-read-unchecked", "megatron-core 0.17.1"),
        ("resiliency-worker-hangs", "megatron-core 0.19.2"),
        ("bridge-rounds-offload-masters", "megatron-bridge 0.6.2"),
        ("fsdp2-stale-state-dict", "torch 2.8.0"),
    ],
)
def test_a_fault_is_shown_on_a_release_that_has_it(fix, where):
    assert make_fix.witness(BY_NAME[fix])[0] == where


def test_a_place_is_the_line_of_the_faulty_statement(megatron_root):
    (place,) = make_fix.places(BY_NAME["scheduler-adds-steps"], tree_at(megatron_root))
    path, line, function = re.fullmatch(r"(.*):(\d+) in (.*)", place).groups()
    lines = (megatron_root / path).read_text().splitlines()
    assert lines[int(line) - 1].strip() == "self.step(increment=num_steps)"
    assert function == "OptimizerParamScheduler.load_state_dict"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("", "make fix NAME="),
        ("shared-step", "Did you mean shared-step-tensor?"),
        ("?", "docs/fixes.md lists them"),
    ],
)
def test_a_bad_name_gets_one_line(name, words):
    done = python("-m", "tools.fix", name, cwd=REPOSITORY)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert words in done.stderr
