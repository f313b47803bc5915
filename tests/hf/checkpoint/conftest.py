import importlib

import pytest

from tests.support import unavailable


@pytest.fixture
def package():
    try:
        return importlib.import_module("compressed_tensors")
    except ImportError:
        unavailable("compressed-tensors is not installed")
