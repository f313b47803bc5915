"""Prints attention's errors on real models, and what FP8 would cost in each of its GEMMs.

Usage: python docs/attention_precision.py TEXT_FILE. It runs on the CPU, in a few minutes.
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import twin8

Tensor = torch.Tensor

MODELS = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
TOKENS, TILE = 1024, 64
# Each GEMM, and the result that its rounding harms most: the output, or a gradient of q, k or v.
GEMMS = {
    "scores": 0,
    "scores, keys centred": 0,
    "probabilities times v": 0,
    "gradient times v": 1,
    "q's gradient": 1,
    "k's gradient": 2,
    "v's gradient": 3,
}


def operands_of(name: str, text: str) -> Iterator[list[Tensor]]:
    """Each layer's q, k, v and output gradient, under the language-modelling loss."""
    layers = []

    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        out.retain_grad()
        layers.append((q, k, v, out))
        return out.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("recorded", attend)
    options = {"attn_implementation": "recorded", "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(text, truncation=True, max_length=TOKENS, return_tensors="pt").input_ids
    model(tokens, labels=tokens).loss.backward()
    for *inputs, out in layers:
        yield [x.detach().bfloat16() for x in (*inputs, out.grad)]


def in_fp8(x: Tensor, dim: int) -> Tensor:
    """With the finest scales that a kernel could have: one for each tile along the GEMM's K."""
    tiles = x.movedim(dim, -1).unflatten(-1, (-1, TILE))
    scales = tiles.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return ((tiles / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).movedim(-1, dim)


def results(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, rounded: str) -> list[Tensor]:
    """In fp32, but for the operands of one GEMM."""

    def gemm(name: str, a: Tensor, b: Tensor) -> Tensor:
        return in_fp8(a, -1) @ in_fp8(b, -2) if rounded.startswith(name) else a @ b

    scale, centred = q.shape[3] ** -0.5, k - k[:, :, 1:2] * rounded.endswith("centred")
    hidden = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).triu(1)
    weights = (gemm("scores", q, centred.mT) * scale).masked_fill(hidden, -torch.inf).softmax(3)
    of_weights = gemm("gradient times v", grad, v.mT)
    of_scores = weights * (of_weights - (weights * of_weights).sum(3, keepdim=True)) * scale
    return [
        gemm("probabilities times v", weights, v),
        gemm("q's gradient", of_scores, k),
        gemm("k's gradient", of_scores.mT, q),
        gemm("v's gradient", weights.mT, grad),
    ]


def errors_of(operands: list[Tensor]) -> Iterator[tuple[str, float]]:
    def error(got: Tensor, want: Tensor) -> float:
        return ((got - want).norm() / want.norm()).item()

    exact = results(*(x.float() for x in operands), "")
    leaves = [x.clone().requires_grad_() for x in operands[:3]]
    out = twin8.attention(*leaves, is_causal=True)
    ours = out.detach(), *torch.autograd.grad(out, leaves, operands[3])
    for name, got, want in zip(("output", "q", "k", "v"), ours, exact, strict=True):
        yield f"twin8, {name}", error(got, want)
    for name, i in GEMMS.items():
        yield f"FP8 {name}", error(results(*(x.float() for x in operands), name)[i], exact[i])


def main() -> None:
    text = " ".join(Path(sys.argv[1]).read_text(encoding="utf-8").split())
    for name in MODELS:
        errors = defaultdict(list)
        for operands in operands_of(name, text):
            for key, error in errors_of(operands):
                errors[key].append(error)
        print(f"{name}: the median layer, and the worst")
        for key, every in errors.items():
            print(f"  {key:28}{statistics.median(every):.3f}  {max(every):.3f}", flush=True)


if __name__ == "__main__":
    main()
