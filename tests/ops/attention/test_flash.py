"""The base of the LSE that PyTorch's flash backward takes, against a stand-in for that op."""

import math
from types import SimpleNamespace

import pytest
import torch

import twin8
from tests.ops.attention.support import assert_within, both_passes, in_float64, operands
from twin8.backends.devices import device_for
from twin8.common.target import Target
from twin8.ops.attention import backward, flash, reference
from twin8.runtime import conformance
from twin8.runtime.op import OPS, every_case


@pytest.fixture
def library(monkeypatch):
    """CPU tensors take a GPU's way, to an op whose probabilities are exp(score) / base ** lse."""
    state = SimpleNamespace(base=math.e, calls=0, factor=1, on_cpu=reference.gradients)

    def stand_in(grad, q, k, v, out, lse, _, __, rows, keys, dropout, is_causal, *seeds, scale):
        state.calls += 1
        dtype, group = q.dtype, q.shape[1] // k.shape[1]
        grad, q, k, v, out = (x.double() for x in (grad, q, k, v, out))
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        p = (q @ k.mT * scale).exp() / state.base ** lse.double()[..., None]
        p = p.tril() if is_causal else p
        of_scores = p * (grad @ v.mT - (grad * out).sum(3, keepdim=True)) * scale
        of_scores, p = (x.to(dtype).double() for x in (of_scores, p))
        of_k, of_v = (x.unflatten(1, (-1, group)).sum(2) for x in (of_scores.mT @ q, p.mT @ grad))
        return (of_scores @ k).to(dtype), (of_k * state.factor).to(dtype), of_v.to(dtype)

    monkeypatch.setattr(reference, "gradients", backward._by_pytorch)
    monkeypatch.setattr(flash, "_lse_factors", {})
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("_scaled_dot_product_flash_attention_backward", stand_in, "CPU")
        yield state


@pytest.mark.parametrize("base", [math.e, 2])
def test_gradients_are_right_in_either_base_after_one_probe(library, base):
    library.base, given = base, operands("cpu", 150)
    for _ in range(2):
        assert_within(both_passes(*given, is_causal=True), in_float64(*given, is_causal=True))
    assert library.calls == 3


def test_a_probe_in_a_capture_is_neither_read_by_the_host_nor_kept(library, monkeypatch):
    library.base, given = 2, operands("cpu", 150)
    with monkeypatch.context() as capture:
        capture.setattr(flash, "is_capturing", lambda _: True)
        capture.setattr(torch.Tensor, "item", lambda _: pytest.fail("the host waited"))
        found = both_passes(*given)
    assert_within(found, in_float64(*given))
    assert_within(both_passes(*given), in_float64(*given))
    assert library.calls == 4


def test_any_other_base_is_an_error(library):
    library.base = 10
    with pytest.raises(RuntimeError, match="neither in base e nor in base 2"):
        both_passes(*operands("cpu", 150))


@pytest.mark.parametrize(("factor", "fails"), [(1, False), (1.1, True)])
def test_selftests_cases_cover_the_backward_pass(library, emulator, monkeypatch, factor, fails):
    library.base, library.factor = 2, factor
    op, moved = OPS["attention_gradients"], []

    def by_device(*arguments, run=op.reference):
        """Only what the self-test has moved to its device reaches the stand-in."""
        with monkeypatch.context() as patch:
            if not any(each is arguments[0] for each in moved):
                patch.setattr(reference, "gradients", library.on_cpu)
            return run(*arguments)

    monkeypatch.setattr(conformance, "_moved", lambda value, _: moved.append(value) or value)
    monkeypatch.setattr(op, "reference", by_device)
    cases = [case for each, case in every_case(Target("gfx942")) if each is op]
    with twin8.emulate("gfx942"):
        cpu = torch.device("cpu")
        faults = [conformance.mismatch(op, case, device_for(cpu), cpu) for case in cases]
    assert [*map(bool, faults)] == [fails] * 2
