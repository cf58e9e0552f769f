from contextlib import ExitStack

import pytest

from scd_stream.simulate import Simulation
from tests.support import DEFAULTS


@pytest.fixture
def simulate():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Simulation(DEFAULTS | {"name": "dim"} | settings))
