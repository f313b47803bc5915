import copy
import pickle

import pytest
import torch
from torch.utils import _pytree

from tests.support import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, SAMPLES, assert_same, fp8, hex_of
from twin8 import Fp8Tensor

HALF = torch.tensor(0.5)


def every_code(dtype):
    return Fp8Tensor(torch.arange(256, dtype=torch.uint8).view(dtype), HALF, "tensor")


def test_recoding_mends_the_special_codes():
    q = Fp8Tensor(fp8("00 80 38 7E FE 01 7F", E4M3), HALF, "tensor").recode(E4M3FNUZ)
    for again in (q, q.recode(E4M3FNUZ), q.recode(E4M3).recode(E4M3FNUZ)):
        assert (hex_of(again), again.scale.item()) == ("00 00 38 7E FE 01 80", 1)


@pytest.mark.parametrize(("ocp", "fnuz"), [(E4M3, E4M3FNUZ), (E5M2, E5M2FNUZ)], ids=str)
def test_recoding_keeps_every_value_that_fits(ocp, fnuz):
    real = every_code(ocp).dequantize()
    assert_same(every_code(ocp).recode(fnuz).dequantize(), real.where(real.isfinite(), torch.nan))
    bound = torch.finfo(ocp).max / 4
    real = every_code(fnuz).dequantize()
    assert_same(every_code(fnuz).recode(ocp).dequantize(), real.clamp(-bound, bound))


def test_dequantizing_by_row_and_by_block():
    ones = torch.ones(3, 3).to(E4M3)
    by_row = Fp8Tensor(ones, torch.tensor([[1.0], [2.0], [3.0]]), "row")
    assert by_row.dequantize().tolist() == [[1] * 3, [2] * 3, [3] * 3]
    by_block = Fp8Tensor(ones, torch.tensor([[1.0, 2.0], [3.0, 4.0]]), (2, 2))
    assert by_block.dequantize(torch.bfloat16).tolist() == [[1, 1, 2], [1, 1, 2], [3, 3, 4]]


def test_dequantizing_narrows_only_the_product():
    q = Fp8Tensor(fp8("7E", E4M3), torch.tensor(2.0**-30), "tensor")
    assert q.dequantize(torch.float16).item() == 448 * 2.0**-30


@pytest.mark.parametrize(
    "trip",
    [
        lambda q: q.to("cpu"),
        copy.deepcopy,
        lambda q: pickle.loads(pickle.dumps(q)),
        lambda q: _pytree.tree_map(torch.clone, q),
    ],
)
def test_it_travels_unchanged(trip):
    q, moved = every_code(E4M3FNUZ), trip(every_code(E4M3FNUZ))
    assert (hex_of(moved), moved.dtype, moved.scale, moved.scaling) == (
        hex_of(q),
        E4M3FNUZ,
        0.5,
        "tensor",
    )


def test_the_saved_sample_of_version_1_loads():
    q = torch.load(SAMPLES / "fp8-tensor-v1.pt", weights_only=True)
    assert (hex_of(q), q.dtype, q.scaling) == ("38 40 C0 7E", E4M3, (1, 128))
    assert q.dequantize().tolist() == [[0.5, 1], [-4, 896]]


def test_a_later_version_is_refused():
    state = {**every_code(E4M3).__getstate__(), "version": 2}
    with pytest.raises(ValueError, match="saved in version 2"):
        Fp8Tensor.__new__(Fp8Tensor).__setstate__(state)


@pytest.mark.parametrize("name", ["data", "scale", "scaling", "other"])
def test_it_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(every_code(E4M3), name, HALF)


@pytest.mark.parametrize(
    ("kind", "message", "misuse"),
    [
        (TypeError, "data must be", lambda q: Fp8Tensor(HALF, HALF, "tensor")),
        (TypeError, "scale must be a float32", lambda q: Fp8Tensor(q.data, 0.5, "tensor")),
        (ValueError, r"scale must have shape \[1\]", lambda q: Fp8Tensor(q.data, HALF, "row")),
        (ValueError, "scale is on meta", lambda q: Fp8Tensor(q.data, HALF.to("meta"), "tensor")),
        (ValueError, "scaling must be", lambda q: Fp8Tensor(q.data, HALF, None)),
        (ValueError, "dtype must be torch.float8_e4m3fnuz", lambda q: q.recode(E5M2)),
        (TypeError, "dtype must be float32", lambda q: q.dequantize(torch.int8)),
        (TypeError, "use .dequantize", lambda q: q.to(torch.bfloat16)),
    ],
)
def test_misuse(kind, message, misuse):
    with pytest.raises(kind, match=message):
        misuse(every_code(E4M3))
