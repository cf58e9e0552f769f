import struct

import pyarrow
import pytest

from scd_stream.common.float32 import shorten_float32


@pytest.mark.parametrize("shortest", [0.1, -1.2345678, 3.4028235e38, -3.4028235e38, 1e-45, 1.2621775e-29, 0.0])
def test_shorten_float32_widened_value_matches_parquet(shortest):
    (widened,) = struct.unpack("<f", struct.pack("<f", shortest))
    assert shorten_float32(widened) == shortest
    assert float(pyarrow.scalar(widened, pyarrow.float32()).cast("string").as_py()) == shortest


@pytest.mark.parametrize("double", [0.1, 1e39, 1e-50, float("inf"), float("nan")])
def test_shorten_float32_other_doubles_are_unchanged(double):
    assert repr(shorten_float32(double)) == repr(double)
