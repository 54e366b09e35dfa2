import pytest

from tests.support.databases import ENGINES, PORTABLE, PORTABLE_MYSQL


@pytest.fixture(params=[*ENGINES, PORTABLE, PORTABLE_MYSQL])
def engine(request):
    return request.param
