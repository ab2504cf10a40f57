import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from expectations import SAMPLED_SCENARIOS, at_least
from hypothesis import settings
from support import command, parameters, selected

from megatron_ckpt_fix.selftest.scenarios import SCENARIOS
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
def kept(request, tmp_path_factory, is_sample):
    """What the selftest has left of the scenarios that the selected tests read, and its report."""
    if folder := os.environ.get("KEPT_BY_SELFTEST"):
        return Path(folder)
    names = set()
    for test in selected(request, "kept"):
        names.update(name for mark in test.iter_markers("reads") for name in mark.args)
        names.update(name for name in SCENARIOS if name in parameters(test).values())
    if is_sample:
        names &= SAMPLED_SCENARIOS
    folder, fused = tmp_path_factory.mktemp("kept"), request.getfixturevalue("transformer_engine")
    if names:
        done = command("selftest", *sorted(names), "--json", "--keep", folder, path=[fused])
        assert done.returncode in (0, 1), done.stderr
        (folder / "report.json").write_text(done.stdout)
    return folder


@pytest.fixture(scope="session")
def is_sample(request):
    """For a test that goes through a list by itself, and takes a shorter one in the sample."""
    return request.config.getoption("--sample")


def pytest_addoption(parser):
    parser.addoption("--all-faults", action="store_true", help="the whole of test_faults.py")
    parser.addoption("--sample", action="store_true", help="obey the marks `full` and `sample`")


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--sample"):
        config.hook.pytest_deselected(items=[test for test in items if not _is_sampled(test)])
        items[:] = filter(_is_sampled, items)
    # The files with jobs go first, so that no worker ends alone on a long one.
    with_jobs = {test.path for test in items if test.get_closest_marker("job")}
    items.sort(key=lambda test: test.path not in with_jobs)
    if config.pluginmanager.hasplugin("xdist"):
        for test in items:  # Tests that share jobs go to one worker.
            group = "kept" if "kept" in test.fixturenames else test.path.stem
            test.add_marker(pytest.mark.xdist_group(group))


def _is_sampled(test):
    return not test.get_closest_marker("full") and all(
        parameters(test)[name] in values
        for mark in test.iter_markers("sample")
        for name, values in mark.kwargs.items()
    )
