"""Every fix against the source of every supported release. It bears out the table of fixes."""

import pytest
from expectations import bridge_has_fault, has_fault, resiliency_has_fault

from megatron_ckpt_fix.engine.plan import plan_all
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.fixes._too_old import TOO_OLD
from tools.releases import PYTHON
from tools.sources import wheels_of

pytestmark = pytest.mark.network

HAS_FAULT = {
    "megatron-core": has_fault,
    "megatron-bridge": bridge_has_fault,
    "nvidia-resiliency-ext": resiliency_has_fault,
}


@pytest.mark.parametrize("version", PYTHON)
def test_each_fix_edits_the_wheels_that_have_its_fault_and_no_others(version):
    for wheel, tree in wheels_of(version).items():
        name, its_version = wheel.split()
        found = {fix: plan.state.value for fix, plan in plan_all(FIXES, tree, TOO_OLD).items()}
        assert found == {
            fix.name: "pending" if HAS_FAULT[name](fix.name, its_version) else "fixed-upstream"
            for fix in FIXES
        }, wheel


def test_no_fix_edits_the_loop_that_frameworks_replace():
    """Each such job would be warned that the fix is shadowed."""
    places = {change.place for fix in FIXES for edit in fix.edits for change in edit.changes}
    assert ("megatron.training.training", "pretrain") in places
    assert ("megatron.training.training", "train") not in places
