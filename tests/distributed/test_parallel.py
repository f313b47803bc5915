import pytest

from tests.distributed.launch import assert_passed, launch

pytest.importorskip("transformers.distributed.tensor_parallel")
from tests.distributed.parallel.__main__ import scenarios

pytestmark = pytest.mark.heavy


def start(device, count, *marks):
    group = pytest.mark.xdist_group(f"{count} parallel ranks")
    return pytest.param((device, count), marks=[group, *marks], id=f"{device}-{count}")


@pytest.fixture(
    scope="module", params=[start("cpu", 2), start("cpu", 4), start("cuda", 2, pytest.mark.gpu)]
)
def ranks(request, tmp_path_factory):
    (device, count), folder = request.param, tmp_path_factory.mktemp("ranks")
    return launch("tests.distributed.parallel", device, folder, count)


@pytest.mark.parametrize("scenario", scenarios)
def test_every_rank_passes(ranks, scenario):
    assert_passed(ranks, scenario)
