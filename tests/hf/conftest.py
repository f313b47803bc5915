import pytest
import torch


@pytest.fixture(autouse=True)
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")
