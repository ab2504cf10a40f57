"""Saves through multi-storage-client, which here maps a POSIX prefix to another local folder."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import in_job, python
from test_saved_folder import new_folder, on_rank_0

from tools.releases import STORAGE_CLIENT, install_apart

pytestmark = [
    pytest.mark.release,
    pytest.mark.job,
    pytest.mark.network,
    pytest.mark.full("the client is a large install"),
]


def feature():
    from megatron.core.msc_utils import MultiStorageClientFeature

    MultiStorageClientFeature.enable()
    return MultiStorageClientFeature


def place(*names):
    return Path(os.environ["SCRATCH"], *names)


def a_mapped_path():
    import toy
    from megatron.core import dist_checkpointing

    feature()
    name = new_folder().name
    found = []
    for version in (toy.OLD, toy.NEW):
        dist_checkpointing.save(toy.state(version), str(place("mapped", name)))
        outcome = toy.outcome(place("mapped", name))
        found.append("absent" if outcome.endswith(f"{name} does not exist") else outcome)
    return found, place("mapped").exists(), sorted(os.listdir(place("store", name)))


def a_path_that_is_not_mapped():
    """The client renames each file into place, so stock replaces read-only ones."""
    import toy

    feature()
    toy.save(folder := new_folder(), toy.OLD)
    on_rank_0(lambda: (folder / "metadata.json").chmod(0o444))
    toy.save(folder, toy.NEW)
    mode = (folder / "metadata.json").stat().st_mode
    return toy.outcome(folder), mode, (folder / "ckpt_fix.json").exists()


def what_is_local():
    from megatron_ckpt_fix.runtime.paths import is_local

    link = new_folder() / "link"
    on_rank_0(lambda: link.symlink_to(place("mapped")))
    paths = place("mapped"), place("mapped", "a"), link / "a", place("mapped-not"), "relative"
    client = feature().import_package()
    found = [is_local(path) for path in paths]
    with mock.patch.object(client, "resolve_storage_client", side_effect=AssertionError):
        assert found == [is_local(path) for path in paths]
    feature().disable()
    return found, all(map(is_local, paths))


@pytest.fixture(scope="module")
def client():
    return install_apart(sys.executable, STORAGE_CLIENT)


@pytest.fixture(scope="module")
def seen(tmp_path_factory, client):
    scratch = tmp_path_factory.mktemp("folders")
    (scratch / "store").mkdir()
    provider = {"type": "file", "options": {"base_path": str(scratch / "store")}}
    config = {
        "profiles": {"store": {"storage_provider": provider}},
        "path_mapping": {f"{scratch}/mapped/": "msc://store/"},
    }
    (file := scratch / "msc.json").write_text(json.dumps(config))
    variables = {"SCRATCH": str(scratch), "MSC_CONFIG": str(file)}
    with in_job(__name__, ranks=2, path=[client], **variables) as jobs:
        yield jobs


def test_a_mapped_path_is_left_to_stock(seen, release):
    stock, fixed = seen["a_mapped_path"]
    # 0.17.1 saves through the client, but looks for the folder of a load without it.
    assert stock[0] == (["absent"] * 2 if release == "0.17.1" else ["old", "new"])
    assert not stock[1] and fixed == stock


def test_other_paths_keep_their_protection(seen):
    stock, fixed = seen["a_path_that_is_not_mapped"]
    assert (stock[0], stock[2]) == ("new", False)
    assert fixed == ["new", stock[1], True]


def test_the_client_is_asked_once_and_only_if_megatron_uses_it(seen):
    assert seen["what_is_local"][1] == [[False, False, False, True, True], True]


def test_asking_imports_nothing(client):
    code = (
        "import sys; from megatron_ckpt_fix.runtime.paths import is_local; "
        "print(is_local('/run'), {'megatron.core', 'multistorageclient'} & set(sys.modules))"
    )
    assert python("-c", code, path=[client]).stdout == "True set()\n"
