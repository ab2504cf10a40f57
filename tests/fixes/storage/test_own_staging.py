"""A tree that stages its own saves would move our staging folder away with its own."""

import pytest
from support import copy_megatron, file_of

from megatron_ckpt_fix.engine.fix import Before, State
from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.engine.rewrite import Source, rewrite
from megatron_ckpt_fix.fixes import FIXES
from megatron_ckpt_fix.fixes._places import SAVE
from megatron_ckpt_fix.fixes.storage import save_overwrites_in_place
from megatron_ckpt_fix.patching import find_tree

pytestmark = pytest.mark.release
FIX = save_overwrites_in_place.FIX


@pytest.fixture(scope="module")
def state_with(megatron_root, tmp_path_factory):
    """Gives the fix's state on a tree whose `save` has been changed by some splices."""
    root = copy_megatron(megatron_root, tmp_path_factory.mktemp("tree"), bytecode=False)
    original = file_of(root, SAVE.module).read_text()

    def state(splices):
        file_of(root, SAVE.module).write_text(rewrite(original, splices))
        return plan(FIX, find_tree(root)).state

    return state


@pytest.mark.parametrize(
    ("anchor", "inside"),
    [
        ("return None", ""),
        ("return async_request", ""),
        ("torch.distributed.barrier()", "def metadata_finalize_fn(): ..."),
    ],
)
def test_a_tree_that_moves_the_folder_itself_is_unrecognised(
    megatron_root, state_with, anchor, inside
):
    source = Source(file_of(megatron_root, SAVE.module).read_text())
    move = Before(SAVE, anchor, "publish(checkpoint_dir)", inside=inside)
    assert state_with(splices := source.splices_for(move)) is State.UNRECOGNISED and splices


def test_our_other_fixes_are_not_taken_for_that(megatron_root, state_with):
    tree = find_tree(megatron_root)
    others = [
        [step.splice for step in plan(fix, tree).steps if step.change.place == SAVE]
        for fix in FIXES
        if fix is not FIX and SAVE.module in fix.modules
    ]
    for splices in (*filter(None, others), [splice for each in others for splice in each]):
        assert state_with(splices) is State.PENDING
