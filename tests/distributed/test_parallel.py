import re

import pytest

from tests.distributed.launch import LOOPBACK, assert_passed, launch
from tests.support import python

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


def test_the_example_learns():
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"
    example = "--local-addr=127.0.0.1", "examples/parallel.py", "--tensor=2", "--tokens=32"
    told = python(*torchrun, *example, CUDA_VISIBLE_DEVICES="", **LOOPBACK).stdout
    losses = [float(each) for each in re.findall(r"loss ([\d.]+)", told)]
    assert losses[-1] < losses[0] / 2
