import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import settings
from support import at_least, command

from tools.releases import TRANSFORMER_ENGINE, unpack, unpack_resiliency

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def release():
    return importlib.metadata.version("megatron-core")


@pytest.fixture
def reshardable_formats(release):
    if not at_least(release, "0.15.3"):
        pytest.skip("this release has neither dp_reshardable nor fully_reshardable")


@pytest.fixture(scope="session")
def megatron_root():
    """The folder that holds the installed, unmodified `megatron`."""
    return Path(importlib.util.find_spec("megatron.core").origin).parents[2]


@pytest.fixture(scope="session")
def transformer_engine():
    """Its wheel, to be put on the path of processes that know how to hide it from Megatron."""
    return unpack(sys.executable, TRANSFORMER_ENGINE)


@pytest.fixture(scope="session")
def with_transformer_engine(transformer_engine):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(transformer_engine)]))
    return lambda: mock.patch.dict(os.environ, PYTHONPATH=path)


@pytest.fixture(scope="session")
def resiliency(release):
    """The folders that this release needs on its path to save asynchronously."""
    return unpack_resiliency(sys.executable, release)


@pytest.fixture(scope="session")
def kept(request, tmp_path_factory):
    """What `selftest all` has left, and its report. The matrix has run it already."""
    if folder := os.environ.get("KEPT_BY_SELFTEST"):
        return Path(folder)
    folder, fused = tmp_path_factory.mktemp("kept"), request.getfixturevalue("transformer_engine")
    done = command("selftest", "all", "--json", "--keep", folder, path=[fused])
    assert done.returncode in (0, 1), done.stderr
    (folder / "report.json").write_text(done.stdout)
    return folder


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="the whole of test_faults.py")
