"""A wrong argument gets one message that names it, before anything runs."""

import numpy as np
import pytest
import torch

import twin8
from tests.support import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, INF, NAN, hex_of

ONE = torch.ones(())
WRONG = [
    (TypeError, "x must be a float32, float16 or bfloat16 tensor, got list", {"x": [1.0]}),
    (TypeError, "x must be .* got ndarray", {"x": np.ones(2)}),
    (TypeError, "x must be .* got a torch.float64 tensor", {"x": ONE.double()}),
    (TypeError, "x must be .* got a torch.int32 tensor", {"x": ONE.int()}),
    (TypeError, "x must be .* got a torch.float8_e4m3fn tensor", {"x": ONE.to(E4M3)}),
    (TypeError, "x must be a dense tensor", {"x": torch.eye(2).to_sparse()}),
    (ValueError, "fmt must be .* got 'fp8'", {"fmt": "fp8"}),
    (ValueError, "fmt must be .* got torch.float16", {"fmt": torch.float16}),
    (TypeError, "fmt must be .* got None", {"fmt": None}),
    (ValueError, "scaling must be .* got 'column'", {"scaling": "column"}),
    (ValueError, r"scaling must be .* got \(0, 128\)", {"scaling": (0, 128)}),
    *((ValueError, "scale must be positive", {"scale": s}) for s in (0, -1.0, INF, NAN, 1e-45)),
    *((TypeError, "scale must be a number", {"scale": s}) for s in ("1", True, [1.0])),
    (TypeError, "scale must be a float32 tensor", {"scale": ONE.half()}),
    (ValueError, r"scale must have one element, got shape \[2\]", {"scale": torch.ones(2)}),
    (ValueError, "scale is on meta, but the input is on cpu", {"scale": ONE.to("meta")}),
    (TypeError, "amax must be a float32 tensor of one element, got float", {"amax": 0.0}),
    (TypeError, "amax must be a float32 tensor", {"amax": ONE.bfloat16()}),
    (ValueError, "amax must have one element", {"amax": torch.ones(0)}),
    (ValueError, "amax and scale must be two tensors", {"amax": ONE, "scale": ONE.view(1)}),
]


@pytest.mark.parametrize("op", [twin8.quantize, twin8.cast_transpose])
@pytest.mark.parametrize(("kind", "message", "arguments"), WRONG)
def test_wrong_argument(op, kind, message, arguments):
    amax = torch.zeros(())
    with pytest.raises(kind, match=message):
        op(**{"x": torch.ones(4), "amax": amax, **arguments})
    assert amax == 0


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), torch.tensor([[2.0]])], ids=repr)
def test_a_scale_may_be_any_kind_of_number(scale):
    assert hex_of(twin8.quantize(torch.tensor([2.0]), scale=scale)) == "38"


@pytest.mark.parametrize(("device", "kind"), [("gpu", ValueError), (True, TypeError)])
def test_wrong_device(device, kind):
    for call in (twin8.quantize(ONE).to, lambda device: twin8.get_format("e4m3", device)):
        with pytest.raises(kind, match="device must be"):
            call(device)


def test_get_format(emulator):
    assert twin8.get_format("e4m3", "cpu") == (E4M3, 448)
    assert twin8.get_format("e5m2", torch.device("cpu")) == (E5M2, 57344)
    with twin8.emulate("gfx942"):
        assert twin8.get_format("e4m3", "cpu") == (E4M3FNUZ, 224)
        assert twin8.get_format("e5m2", "cpu") == (E5M2FNUZ, 28672)
        assert twin8.get_format(E4M3, "cpu") == (E4M3, 448)
        assert twin8.get_format(E4M3FNUZ, "cpu") == (E4M3FNUZ, 240)


X, WIDE, VECTOR = torch.ones(3, 4), torch.ones(3, 8), torch.ones(4)
FUSED = {
    twin8.cast_transpose_dbias: {"grad": X, "act": "gelu", "act_input": X},
    twin8.cast_transpose_dglu: {"grad": X, "act_input": WIDE},
    twin8.glu_quantize: {"act_input": WIDE},
    twin8.norm_quantize: {"x": X, "weight": VECTOR},
    twin8.multi_cast_transpose: {"xs": [X, WIDE]},
}
DBIAS, DGLU, GLU, NORM, MULTI = FUSED
WRONG_FUSED = [
    *((op, 'act must be "gelu" .* got .swish', {"act": "swish"}) for op in (DBIAS, DGLU, GLU)),
    *((op, r"scaling must be .* got \(128,\)", {"scaling": (128,)}) for op in FUSED),
    *((op, "fmt must be", {"fmt": "int8"}) for op in FUSED),
    (GLU, "act must be .* got <built-in", {"act": torch.relu}),
    (GLU, r"scaling must be .* got \(1, 1.5\)", {"scaling": (1, 1.5)}),
    (GLU, "scale can be given only with .* for 'row'", {"scaling": "row", "scale": 1.0}),
    (GLU, r"even width; got shape \[3\]", {"act_input": torch.ones(3)}),
    (DBIAS, "act and act_input go together", {"act": None}),
    (DBIAS, "act and act_input go together", {"act_input": None}),
    (DBIAS, r"act_input must have shape \[3, 4\] .* got \[4, 3\]", {"act_input": X.T}),
    (DBIAS, "act_input must have grad's dtype", {"act_input": X.half()}),
    (DBIAS, "act_input is on meta", {"act_input": X.to("meta")}),
    (DBIAS, "grad must have at least one dimension", {"grad": ONE}),
    (DGLU, r"act_input must have shape \[3, 8\] .* got \[3, 4\]", {"act_input": X}),
    (NORM, r"weight must have shape \[4\] .* got \[8\]", {"weight": WIDE[0]}),
    (NORM, "weight must be a float32, .* got NoneType", {"weight": None}),
    (NORM, "bias must be a float32, .* got str", {"bias": "e4m3"}),
    (NORM, 'norm must be "rms" or "layer"', {"norm": "batch"}),
    *((NORM, "eps must be", {"eps": eps}) for eps in (-1, NAN, INF, None)),
    (MULTI, "xs must be a sequence of tensors", {"xs": X}),
    (MULTI, r"xs\[1\] must be a float32", {"xs": [X, X.int()]}),
    (MULTI, r"xs\[1\] is on meta", {"xs": [X, X.to("meta")]}),
    (MULTI, "scale has 1 entries, but xs has 2", {"scale": [1.0]}),
    (MULTI, "scale must be a sequence or a 1-d tensor", {"scale": 1.0}),
    (MULTI, r"scale\[1\] must be positive", {"scale": [1.0, 0.0]}),
    (MULTI, r"amax\[0\] must be a float32 tensor", {"amax": [0.0, 0.0]}),
    (MULTI, "amax and scale must be two", {"scale": VECTOR[:2], "amax": VECTOR[1:3]}),
]


@pytest.mark.parametrize(("op", "message", "arguments"), WRONG_FUSED)
def test_wrong_argument_of_a_fused_cast(op, message, arguments):
    amax = torch.zeros(2 if op is MULTI else ())
    with pytest.raises((TypeError, ValueError), match=message):
        op(**{**FUSED[op], "amax": amax, **arguments})
    assert not amax.any()
