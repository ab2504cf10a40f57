"""Makes forks of the installed Megatron: with our repairs under other names, or with a fault."""

import ast
import re
import shutil
import textwrap

from support import REPOSITORY, copy_megatron, file_of

from megatron_ckpt_fix.engine.fix import Edit, Replace
from megatron_ckpt_fix.engine.plan import plan
from megatron_ckpt_fix.engine.stages import apply_fixes
from megatron_ckpt_fix.engine.vendor import Helpers
from megatron_ckpt_fix.patching import find_tree

# Names that a later edit of the same fix reads.
_HANDED_ON = {"guarded_save", "guarded_load", "staged_save", "leaked_steps"}


class _Disguise(ast.NodeTransformer):
    """The same behaviour in another syntax tree."""

    def __init__(self, renamed):
        self._renamed = renamed

    def visit_Name(self, node):
        name = ast.Name(f"their_{node.id}" if node.id in self._renamed else node.id, node.ctx)
        if not isinstance(node.ctx, ast.Load):
            return name
        return ast.Subscript(ast.List([name], ast.Load()), ast.Constant(0), ast.Load())


def _disguised(change):
    helpers = set(change.helpers)
    code = _Disguise(helpers | _HANDED_ON).visit(ast.parse(textwrap.dedent(change.code)))
    uses = tuple(f"{home}.their_{name}" for name, home in change.helpers.items())
    return change._replace(code=ast.unparse(ast.fix_missing_locations(code)), uses=uses)


def repair_in_disguise(root, fixes, scratch, insertions_only=False):
    folder = find_tree(root)
    helpers = shutil.copytree(REPOSITORY / "megatron_ckpt_fix/runtime", scratch / "helpers")
    theirs = []
    for fix in fixes:
        changes = dict.fromkeys(step.change for step in plan(fix, folder).steps)
        changes = [c for c in changes if not (insertions_only and isinstance(c, Replace))]
        for name, home in (each for change in changes for each in change.helpers.items()):
            with file_of(helpers, home).open("a") as file:
                file.write(f"their_{name} = {name}\n")
        edits = tuple(Edit.of(_disguised(change)) for change in changes)
        theirs.append(fix._replace(edits=edits, needs=()))
    stages = apply_fixes(theirs, folder, Helpers(helpers, "megatron.core.repairs"))
    assert [stage.reason for stage in stages if stage.reason] == []
    for path, content in folder.changes().items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)


def leaking(root, to, *keys):
    """A copy whose `dp_reshardable` skips those keys of a parameter's state, and leaves them plain.

    The forks of slime and miles do that with `step`.
    """
    file = file_of(copy_megatron(root, to), "megatron.core.optimizer.distrib_optimizer")
    text, count = re.subn(
        r"( +)if key == 'padding':\n",
        rf"\1if key in {keys}:\n\1    continue\n\g<0>",
        file.read_text(),
    )
    assert count == 1
    # Else our fix would take the tree for one that keeps its step to itself.
    file.write_text(re.sub(r" +if key == 'step':\n( +#.*\n)* +tensors\[key\] = .*\n.*\n", "", text))
    return to
