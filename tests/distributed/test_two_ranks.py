import copy

import pytest
import torch

import twin8
from tests.distributed.launch import assert_passed, launch
from tests.distributed.scenarios import scenario as scenarios
from tests.nn.support import assert_identical, assert_near, plain_model, step, with_kernels
from twin8.distributed.fsdp import GatheredWeight

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return launch("tests.distributed.scenarios", request.param, tmp_path_factory.mktemp("ranks"), 2)


@pytest.mark.heavy
@pytest.mark.parametrize("scenario", scenarios)
def test_both_ranks_pass(ranks, scenario):
    assert_passed(ranks, scenario)


def test_a_wrapped_weight_acts_as_a_plain_one_without_fsdp():
    plain, wrapped, x = plain_model(), plain_model(), torch.randn(8, 32)
    twin8.convert(plain, "tensorwise")
    twin8.convert(wrapped, "tensorwise", fp8_all_gather=True)
    wrapped = copy.deepcopy(wrapped)
    for model in (plain, wrapped):
        step(model, x)
        torch.optim.AdamW(model.parameters(), 0.1).step()
        model.bfloat16()
    assert type(wrapped[0].weight) is not torch.nn.Parameter
    assert {type(each) for each in wrapped.state_dict().values()} == {torch.Tensor}
    assert_identical(wrapped.state_dict(), plain.state_dict())
    assert_identical(step(wrapped, x.bfloat16()), step(plain, x.bfloat16()))


@with_kernels
def test_a_gathered_weight_gives_what_its_source_would(backend):
    plain = twin8.nn.Linear(40, 24, recipe="tensorwise", device=backend.device)
    gathered, q = copy.deepcopy(plain), twin8.quantize(plain.weight)
    gathered.weight = torch.nn.Parameter(GatheredWeight(q.data, q.scale, torch.float32))
    x = backend.randn(9, 40, dtype=torch.float32)
    expected = step(plain, x)
    assert_identical(step(gathered, x), expected)
    assert torch.equal(gathered.weight + 0, q.dequantize())
    with pytest.raises(RuntimeError, match="read-only"):
        gathered.weight.data.zero_()
    if backend.name != "gfx942":
        compiled = torch.compile(gathered, fullgraph=True, backend="aot_eager")
        assert_identical(step(gathered, x, call=compiled), expected)


@with_kernels
@pytest.mark.parametrize(("recipe", "block"), [("rowwise", (1, 0)), ("blockwise", (128, 128))])
def test_a_fused_mlp_joins_gathered_rows_and_blocks(backend, recipe, block):
    torch.manual_seed(0)
    plain = twin8.nn.GatedMLP(144, 128, recipe=recipe, device=backend.device)
    plain.up_proj.weight.data *= 5
    gathered, x = copy.deepcopy(plain), backend.randn(9, 144, dtype=torch.float32)
    for layer in gathered.children():
        q = twin8.quantize(layer.weight, scaling="row" if recipe == "rowwise" else block)
        layer.weight = torch.nn.Parameter(GatheredWeight(q.data, q.scale, torch.float32, block))
    got, expected = step(gathered, x, x), step(plain, x, x)
    assert_identical(got[0], expected[0])
    assert_near(got, expected, 0.1 if recipe == "rowwise" else 0)


@with_kernels
@pytest.mark.parametrize("names", ["gate_proj up_proj down_proj", "gate_proj", "up_proj"])
def test_a_fused_mlp_takes_gathered_weights(backend, names):
    """If all are gathered, each keeps its own scale, as a lone layer's does."""
    torch.manual_seed(0)
    plain = twin8.nn.GatedMLP(40, 24, recipe="tensorwise", device=backend.device)
    plain.up_proj.weight.data *= 5
    gathered, x = copy.deepcopy(plain), backend.randn(9, 40, dtype=torch.float32)
    for layer in map(gathered.get_submodule, names.split()):
        q = twin8.quantize(layer.weight)
        layer.weight = torch.nn.Parameter(GatheredWeight(q.data, q.scale, torch.float32))
    with plain.up_proj.register_forward_hook(lambda *_: None):
        got, unfused = step(gathered, x, x), step(plain, x, x)
    assert_near(got, unfused, 0.15)
    if "down_proj" in names:
        assert_near(got[:1], unfused[:1], 1e-2)
