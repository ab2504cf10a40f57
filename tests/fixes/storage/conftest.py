import pytest
from support import in_job


@pytest.fixture(scope="module")
def seen(request, tmp_path_factory, resiliency):
    """What the test module's functions give on two ranks, on stock and with the fixes."""
    scratch = str(tmp_path_factory.mktemp("folders"))
    with in_job(request.module.__name__, ranks=2, path=resiliency, SCRATCH=scratch) as jobs:
        yield jobs
