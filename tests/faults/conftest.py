import pytest

from tests.faults.fault_helpers import Admin


@pytest.fixture
def admin(kafka):
    return Admin(kafka)
