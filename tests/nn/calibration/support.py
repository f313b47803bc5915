"""Checks what each layer was calibrated on, against whole runs of a plain copy of the model."""

import copy
import re

import pytest
import torch

import twin8
from twin8.nn.calibration import experts, layers
from twin8.nn.selection import weights_of


def correlated(tokens, width, seed=0):
    """A few directions and a few inputs dominate, as in a trained model."""
    fixed, own = torch.Generator().manual_seed(width), torch.Generator().manual_seed(seed)
    mixing = torch.randn(width, width, generator=fixed) * torch.logspace(0, -2, width)[:, None]
    return torch.randn(tokens, width, generator=own) @ mixing * torch.rand(width, generator=fixed)


def call(model, batch):
    return model(batch) if isinstance(batch, torch.Tensor) else model(**batch)


def frozen_with_hessians(model, batches, **options):
    """The report, and each matrix that GPTQ was given, with its Hessian."""
    given, gptq = [], layers.gptq

    def recorded(real, hessian, *rest):
        given.extend(zip(real.cpu(), hessian.to("cpu", copy=True), strict=True))
        return gptq(real, hessian, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layers, "gptq", recorded)
        patch.setattr(experts, "gptq", recorded)
        return twin8.freeze(model, "int4", calibration=batches, **options), given


def hessian_for(given, real):
    [found] = [h for w, h in given if w.shape[1] == real.shape[1] and (w == real[0]).all(1).any()]
    return found


def block_of(name):
    return re.match(r"(.*?\b\d+\b|.*)", name)[0]


def assert_hessians(model, batches, unpadded=None, error=1e-4, **options):
    """Each block must have seen what the quantized blocks before it give on `unpadded`."""
    plain = copy.deepcopy(model).eval()
    report, given = frozen_with_hessians(model, batches, **options)
    names = {plain.get_submodule(name): name for name in report.converted}
    inputs = {}

    def note(layer, args):
        inputs.setdefault(layer, []).append(args[0].flatten(0, -2).double().cpu())

    for layer in names:
        layer.register_forward_pre_hook(note)
    while names:
        inputs.clear()
        with torch.no_grad():
            for batch in unpadded or batches:
                call(plain, copy.deepcopy(batch))
        block = block_of(next(names[each] for each in inputs if each in names))
        for layer in [each for each in names if block_of(names[each]) == block]:
            name, x, [real] = names.pop(layer), torch.cat(inputs[layer]), weights_of(layer)
            expected = x.T @ x
            assert (hessian_for(given, real.cpu()) - expected).norm() <= error * expected.norm(), (
                name
            )
            real.copy_(model.get_submodule(name).quantized_weight.dequantize())
    return report, given
