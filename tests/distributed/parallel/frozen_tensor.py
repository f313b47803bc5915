"""Frozen models under tensor parallelism.

Run it as `python -m tests.distributed.parallel.frozen_tensor cpu FOLDER 2`.
"""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import twin8
from tests.distributed.launch import Scenarios
from tests.distributed.parallel.support import Traffic, causal_lm, mesh_of, tokens
from tests.distributed.parallel.tensor import assert_same_on_all_ranks, loaded, parallelized
from tests.nn.support import assert_identical, distance
from tests.ops.int_gemm.test_imported import weight_of
from twin8.nn.frozen import making

scenario = Scenarios()

WIDE = {"hidden_size": 128, "head_dim": 32, "attention_bias": True, "use_cache": True}


def frozen_lm(device, scheme=None):
    model = causal_lm(device, **WIDE).to(torch.bfloat16 if device == "cuda" else torch.float32)
    for name, each in model.named_parameters():
        if name.endswith("bias"):
            each.data.copy_(torch.linspace(-0.05, 0.05, len(each)))
    if scheme:
        twin8.freeze(model, scheme)
    return model.eval()


def assert_generates_like(model, alone, device, most):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    prompt = tokens(0, device, 2, 5)
    with Traffic() as traffic:
        made = model.generate(prompt, **options, output_logits=True, return_dict_in_generate=True)
    assert traffic.bytes("allreduce")
    assert_same_on_all_ranks(made.sequences)
    with torch.no_grad():
        expected = alone(made.sequences).logits[:, 4:-1]
    assert distance(torch.stack(made.logits, 1), expected) < most
    assert distance(model(made.sequences).logits[:, 4:-1], expected) < most  # unfused


@scenario
def frozen_models_shard_and_generate(device, folder):
    count, rounding = dist.get_world_size(), 0.03 if device == "cuda" else 1e-4
    for scheme in "fp8", "int4", "int8":
        # A GPU sums in bf16, which changes some roundings to FP8.
        most = 0.08 if (scheme, device) == ("fp8", "cuda") else rounding
        alone = frozen_lm(device, scheme)
        first = parallelized(frozen_lm(device, scheme), mesh_of(device))
        later = loaded(device, folder, scheme, frozen_lm(device))
        assert "model.layers.0" in twin8.freeze(later, scheme).fused
        for model in first, later:
            assert_generates_like(model, alone, device, most)
            own, expected = (each.model.layers[0].mlp.down_proj for each in (model, alone))
            assert model.num_parameters() == frozen_lm(device).num_parameters()
            assert own.quantized_weight.shape == (128, 128 // count)
            assert_identical(own.weight.full_tensor() + 0, expected.weight + 0)
    with pytest.raises(TypeError, match="its input must be a DTensor"):
        first.model.layers[0].mlp.up_proj.forward(torch.ones(1, 128, device=device))
    with pytest.raises(NotImplementedError, match="no state_dict under tensor parallelism"):
        first.state_dict()
    with pytest.raises(ValueError, match="is sharded"):
        twin8.save(first, f"{folder}/never")
    with pytest.raises(ValueError, match="is sharded"):  # though only rank 0 would write
        later.save_pretrained(f"{folder}/never")
    config = twin8.Twin8Config("int8")
    model = loaded(device, folder, "quantized", frozen_lm(device), quantization_config=config)
    assert_generates_like(model, alone, device, rounding)


def frozen_layer(weight, device, inputs="row"):
    layer = nn.Linear(*weight.shape[::-1], False, device)
    inputs = inputs if isinstance(weight, twin8.Fp8Tensor) else None
    making.install(layer, weight.to(device), inputs)
    return layer


@scenario
def a_row_parallel_input_is_rounded_as_on_one_rank(device, _):
    """Only the last rank has the outlier, so with a scale of its own any other would differ."""
    torch.manual_seed(0)
    real, x = torch.randn(48, 512), torch.randn(5, 512)
    real[:, -1], x[:, -1] = 0, 37
    for inputs, scaling in ("row", "row"), ("tensor", "tensor"), ("block", (128, 128)):
        alone = frozen_layer(twin8.quantize(real, scaling=scaling), device, inputs)
        layer = parallelize_module(copy.deepcopy(alone), mesh_of(device), RowwiseParallel())
        own = x.to(device).chunk(dist.get_world_size(), 1)[dist.get_rank()]
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            y = layer(own)
        assert distance(y, alone(x.to(device))) < 1e-3, inputs
        maxima = [call for call in spy.call_args_list if dist.ReduceOp.MAX in call.args[1:]]
        assert len(maxima) == (inputs != "block")  # no block spans ranks


@scenario
def each_kind_of_frozen_weight_is_cut_exactly(device, _):
    real = torch.randn(512, 512, generator=torch.Generator().manual_seed(0))
    weights = [weight_of(kind, 70, 128)[0] for kind in ("mxfp4", "nvfp4")]
    weights += [twin8.quantize(real, scaling=each) for each in ("tensor", (128, 128))]
    weights.append(twin8.quantize_weight(real[:70, :101], 8, zero_point=True))
    reordered = weight_of("reordered", 70, 128)[0]
    cases = [*itertools.product(weights, (ColwiseParallel, RowwiseParallel))]
    for weight, style in *cases, (reordered, ColwiseParallel):
        layer = parallelize_module(frozen_layer(weight, device), mesh_of(device), style())
        assert_identical((layer.weight + 0).full_tensor().cpu(), weight.dequantize())

    odd = twin8.quantize_weight(real[:, :96], 4, group_size=32)
    for weight, error in (reordered, "activation order"), (odd, "no multiple of a scale's 32"):
        with pytest.raises((NotImplementedError, ValueError), match=error):
            parallelize_module(frozen_layer(weight, device), mesh_of(device), RowwiseParallel())


if __name__ == "__main__":
    scenario.run_on_every_rank()
