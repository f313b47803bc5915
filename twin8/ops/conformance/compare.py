"""When a kernel's results count as the reference's."""

from collections.abc import Mapping

import torch

from twin8.common.formats import ENCODINGS

Tensor = torch.Tensor
Outputs = Mapping[str, Tensor | None]


def first_difference(results: Outputs, expected: Outputs, exact: bool = True) -> str | None:
    """Exact FP8 results agree in every bit, and others in value, where NaN equals NaN.

    Fused ones may round the other way now and then, as any two fp32 computations would.
    """
    for name, want in expected.items():
        got = results[name]
        if got is None or want is None:
            if got is not want:
                return f"only one of the two has {name}"
            continue
        got = got.to(want.device)
        if got.dtype in ENCODINGS:
            got, want = got.view(torch.uint8), want.view(torch.uint8)
            wrong = got != want if exact else _too_far_apart(got, want)
        elif name == "product":
            wrong = _beyond_a_sums_error(got, want)
        elif name in ("attention", "lse"):
            wrong = _beyond_a_weights_error(got, want)
        elif name.endswith("gradient"):
            wrong = _beyond_16_bit_error(got, want)
        else:
            relative = 0 if exact else max(1e-4, torch.finfo(want.dtype).eps)
            absolute = 0 if exact else 1e-4 * want.abs().nan_to_num(0, 0).median().item()
            wrong = ~got.isclose(want, relative, absolute, equal_nan=True)
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} differ; at {list(at)} "
                f"it has {got[at].item()} for {want[at].item()}"
            )
    return None


def _too_far_apart(got: Tensor, want: Tensor) -> Tensor:
    steps = (_in_order(got) - _in_order(want)).abs()
    if steps.count_nonzero() > 2 + steps.numel() // 200:
        return steps > 0
    # Where terms cancel, a result near zero has no correct digits in fp32.
    return (steps > 1) & ((steps > 1).sum() > steps.numel() // 20_000)


def _beyond_a_sums_error(got: Tensor, want: Tensor) -> Tensor:
    """A matrix unit errs by a share of its terms, which a small result does not show."""
    typical = want.float().square().nan_to_num(0, 0).mean().sqrt().item()
    return ~got.isclose(want, max(2e-3, torch.finfo(want.dtype).eps), 0.02 * typical, True)


def _beyond_a_weights_error(got: Tensor, want: Tensor) -> Tensor:
    """Now and then a probability rounds the other way, which moves its row by a little."""
    error = (got.float() - want).where(got != want, 0)
    typical = want.float().nan_to_num(0, 0, 0).square().mean(-1, keepdim=True).sqrt()
    is_rare = (error.abs() > 0.01 * typical).float().mean() < 0.05
    return ~(error.abs() <= typical * (0.3 if is_rare else 0.01))


def _beyond_16_bit_error(got: Tensor, want: Tensor) -> Tensor:
    """Fused attention rounds its probabilities to 16 bits, so an error follows its row's size."""
    squares = want.square()
    return ~((got - want).abs() <= 0.05 * (squares.mean(-1, keepdim=True) + squares.mean()).sqrt())


def _in_order(codes: Tensor) -> Tensor:
    size = (codes & 0x7F).to(torch.int16)
    return torch.where(codes > 0x7F, -size, size)
