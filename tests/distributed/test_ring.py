import re

import pytest
import torch

from tests.distributed.launch import assert_passed, launch
from tests.distributed.ring_scenarios import scenario as scenarios
from tests.support import require_toolchain

pytestmark = [pytest.mark.xdist_group("ring"), pytest.mark.heavy]


@pytest.fixture(
    scope="module",
    params=[("cpu", 2), ("cpu", 4), pytest.param(("cuda", 2), marks=pytest.mark.gpu)],
    ids=["2 gloo", "4 gloo", "2 nccl"],
)
def ranks(request, tmp_path_factory):
    device, count = request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if request.param == ("cpu", 2):
        require_toolchain("emulator")
    run = launch("tests.distributed.ring_scenarios", device, tmp_path_factory.mktemp("ring"), count)
    print(*sorted(set(re.findall(r"(?:error|traffic) o.*?: \d\.\d+", run.stdout))), sep="\n")
    return run


@pytest.mark.parametrize("scenario", scenarios)
def test_every_rank_passes(ranks, scenario):
    assert_passed(ranks, scenario)
