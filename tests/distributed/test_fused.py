import pytest
import torch

from tests.distributed.fused_scenarios import scenario as scenarios
from tests.distributed.launch import assert_passed, launch

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.heavy]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    folder = tmp_path_factory.mktemp("ranks")
    return launch("tests.distributed.fused_scenarios", request.param, folder, 2)


@pytest.mark.parametrize("scenario", scenarios)
def test_both_ranks_pass(ranks, scenario):
    assert_passed(ranks, scenario)
