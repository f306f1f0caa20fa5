"""The checks share the test suite's harness."""

import pytest
from released import COMMITS, load_released

from test_agora import clean_environment, make, web

__all__ = ["clean_environment", "make", "web"]


@pytest.fixture(scope="module", params=COMMITS)
def old(request, tmp_path_factory):
    """Each released program in turn."""
    return load_released(tmp_path_factory.mktemp("released"), request.param)
