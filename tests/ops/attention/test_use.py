"""Arguments, and attention under PyTorch's tools."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import twin8
from tests.nn.support import assert_identical, unemulated
from tests.ops.attention.support import both_passes, errors, operands, states
from tests.support import NAN
from twin8.backends import devices
from twin8.common.target import Target
from twin8.ops.attention import op, reference
from twin8.ops.attention.problem import Operands, Options

Q, K, V, _ = operands("cpu", 4, heads=(4, 2))


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ((Q[0], K, V), {}, r"q must be \[batch, heads"),
        ((Q, K, None), {}, "v must be a float32"),
        ((Q, K.half(), V), {}, "k is torch.float16, but q"),
        ((Q, K.to("meta"), V), {}, "k is on meta"),
        ((Q, K, V[:, :, :3]), {}, "k and v must have one shape"),
        ((Q.repeat(2, 1, 1, 1), K, V), {}, "one batch and head size"),
        ([x[..., :44] for x in (Q, K, V)], {}, "multiple of 8 up to 256, got 44; pad"),
        ((Q, K, V.repeat(1, 1, 1, 5)), {}, "up to 256, got 320$"),
        ((Q, K, V), {"window": 3}, "needs is_causal=True"),
        ((Q, K, V), {"window": 0, "is_causal": True}, "window must be at least 1"),
        ((Q, K, V), {"window": (3, 0), "is_causal": True}, "window must be an integer"),
        ((Q, K, V), {"softcap": 0}, "softcap must be positive"),
        ((Q, K, V), {"softcap": True}, "softcap must be a number"),
        ((Q, K, V), {"sinks": [0.0] * 4}, "sinks must be a floating-point tensor"),
        ((Q, K, V), {"sinks": torch.zeros(2)}, "each of q's 4 heads"),
        ((Q[:, :3], K, V), {}, "3 heads must be a multiple of the 2"),
        ((Q[:, :, :1].expand(-1, -1, 2**29 + 1, -1), K, V), {}, r"at most 2\*\*29 tokens"),
        ((Q, K, V), {"is_causal": Q}, "is_causal must be True or False"),
        ((Q, K, V), {"scale": NAN}, "scale must be finite"),
        ((Q, K, V), {"scale": "1"}, "scale must be a number"),
        ((Q, K, V), {"q_offset": 1.5}, "must be integers"),
        ((Q, K, V), {"q_offset": np.int64(1)}, "must be integers"),
        ((Q, K, V), {"group": 2}, "group must be a process group"),
        ((Q, K, V), {"state": twin8.DelayedScaling()}, "state must be a dict"),
        ((Q, K, V), {"state": {"key": twin8.DelayedScaling()}}, "got 'key'"),
        ((Q, K, V), {"state": {"q": 1.0}}, "must be a DelayedScaling"),
        ((Q, K, V), {"state": {"v": twin8.DelayedScaling("e5m2")}}, 'fmt="e4m3"'),
        ((Q, K, V), {"state": states("meta")}, r"state\['q'\] is on meta"),
    ],
)
def test_wrong_arguments(given, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        twin8.attention(*given, **options)


def test_a_gpu_without_fp8_is_refused(emulator, monkeypatch):
    with twin8.emulate("sm_90"):
        monkeypatch.setattr(devices.device_of(Q), "target", Target("sm_80"))
        with pytest.raises(RuntimeError, match=r"multiplies in FP8.*sm_80"):
            twin8.attention(Q[:, :2, :3], K, V)


def test_nothing_is_quadratic_in_the_sequence():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made = op(*args, **kwargs or {})
            sizes.append(made.numel() if isinstance(made, torch.Tensor) else 0)
            return made

    sizes, (q, k, v, grad) = [], operands("cpu", 4096, heads=(1, 1))
    given = Operands(q, *op.tiles_of(k, v))
    options = Options(4096, 64, -4096, 0, 0.1, 0.0, q.dtype, False)
    with Watch():
        reference.gradients(given, options, reference.attend(given, options, None), grad, None)
    assert max(sizes) <= 4096**2 / 4


@unemulated
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_changes_nothing(backend, reentrant):
    def run(wrap):
        (*leaves, grad), state = operands(backend.device, 50), states(backend.device)
        out = wrap(
            lambda *x: twin8.attention(*x, state=state), *(x.requires_grad_() for x in leaves)
        )
        out.backward(grad)
        return [out, *(x.grad for x in leaves), *(each.amax for each in state.values())]

    again = run(lambda attend, *x: checkpoint(attend, *x, use_reentrant=reentrant))
    assert_identical(again, run(lambda attend, *x: attend(*x)))


@unemulated
@pytest.mark.heavy
def test_compiles_as_one_graph_for_any_length(backend):
    torch.compiler.reset()
    compiled = torch.compile(twin8.attention, fullgraph=True, backend="aot_eager")
    for rows in (40, 150, 300):
        given = [
            x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands(backend.device, rows)
        ]
        options = {"is_causal": True, "window": 99, "softcap": 9.0, "sinks": given[0][0, :, 0, 0]}
        got = both_passes(*given, compiled, **options)
        assert max(errors(got, both_passes(*given, **options))) < 5e-3


@pytest.mark.gpu
def test_a_first_call_can_be_captured():
    q, k, v, _ = operands("cuda", 333)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = twin8.attention(q, k, v)
    k.mul_(-3)
    graph.replay()
    assert_identical(out, twin8.attention(q, k, v))
    with pytest.raises(TypeError, match="float16 or bfloat16 on a GPU"):
        twin8.attention(q.float(), k.float(), v.float())


@pytest.mark.gpu
@pytest.mark.heavy
def test_past_2_to_the_31_elements():
    q = torch.zeros(1, 2**15 + 1, 512, 128, dtype=torch.float16, device="cuda")
    k, v = torch.zeros(2, 1, 1, 2, 128, dtype=torch.float16, device="cuda")
    q[0, -1, -1], k[0, 0, 1], v[0, 0, 1] = 4, 4, 2
    assert twin8.attention(q, k, v)[0, -1, -2:, -1].tolist() == [1, 2]
