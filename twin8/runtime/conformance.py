"""Holds an op's kernels against its reference, on small cases.

The tests, `twin8 selftest`, `twin8 compile` and the check at first use all draw on these.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from twin8.backends.interface import KernelSpec
from twin8.backends.launcher import Device
from twin8.common.errors import REFERENCE_HINT, KernelError
from twin8.common.formats import ENCODINGS
from twin8.common.target import Target
from twin8.common.torch_compat import is_capturing
from twin8.runtime.executor import executor_for
from twin8.runtime.plan import Launch, plan_of

if TYPE_CHECKING:
    from twin8.runtime.op import Op

Tensor = torch.Tensor
Tolerance = Callable[[Tensor, Tensor], Tensor]  # marks the elements of a result that are wrong


def exact(got: Tensor, want: Tensor) -> Tensor:
    """FP8 results agree in every bit, and others in value, where NaN equals NaN."""
    return ~got.isclose(want, 0, 0, equal_nan=True)


def rounded(got: Tensor, want: Tensor) -> Tensor:
    """A result may round the other way now and then, as any two fp32 computations would."""
    if want.is_floating_point():
        typical = want.abs().nan_to_num(0, 0).median().item()
        return ~got.isclose(want, max(1e-4, torch.finfo(want.dtype).eps), 1e-4 * typical, True)
    ranks = [torch.where(c > 0x7F, 0x80 - c.short(), c.short()) for c in (got, want)]
    steps = (ranks[0] - ranks[1]).abs()
    if steps.count_nonzero() > 2 + steps.numel() // 200:
        return steps > 0
    # Where terms cancel, a result near zero has no correct digits in fp32.
    return (steps > 1) & ((steps > 1).sum() > steps.numel() // 20_000)


class Case(NamedTuple):
    arguments: Any  # called, it makes the op's arguments on the CPU; reports show its repr
    tolerance: Tolerance = exact
    family: str = ""  # its row in the self-test, by default the op's name
    op: str = ""  # the op that takes these arguments, if another stands in for this one


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Values over many binades."""
    seeded = torch.Generator().manual_seed(seed)
    normal = torch.randn(2, *shape, generator=seeded, dtype=torch.float32, device="cpu")
    return normal[0] * (2 * normal[1]).exp2()


def first_difference(
    results: Mapping[str, Any], expected: Mapping[str, Any], tolerance: Tolerance = exact
) -> str | None:
    for name, want in expected.items():
        if (got := results[name]) is None or want is None:
            if got is not want:
                return f"only one of the two has {name}"
            continue
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{name} is {got.dtype} {list(got.shape)}, not {want.dtype} {list(want.shape)}"
        got, want = (t.view(torch.uint8) if t.dtype in ENCODINGS else t for t in (got, want))
        if (wrong := tolerance(got := got.to(want.device), want)).any():
            at = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of {name} differ; at {list(at)} "
                f"it has {got[at].item()} for {want[at].item()}"
            )
    return None


def mismatch(op: "Op", case: Case, device: Device, where: torch.device) -> str | None:
    """How the kernels' results differ from the reference's on the CPU, or None."""
    op = op.running(case)
    moved, given = [_moved(each, where) for each in case.arguments()], case.arguments()
    call = op.split(moved)
    found = executor_for(plan_of(*call, device.target), device, call[2])(*call[2])
    got = _named(found, op.written(moved))
    expected = _named(op.reference(*given), op.written(given))
    if got.keys() != expected.keys():
        return f"it gives {[*got]}, and its reference {[*expected]}"
    return first_difference(got, expected, case.tolerance)


def kernels_of(op: "Op", case: Case, target: Target) -> list[KernelSpec]:
    op = op.running(case)
    steps = plan_of(*op.split(case.arguments()), target).steps
    return [step.spec for step in steps if isinstance(step, Launch)]


def _named(results: Any, written: Sequence[Any]) -> dict[str, Any]:
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    changed = [t for each in written for t in (each if isinstance(each, list) else [each])]
    named = {f"result {i}": each for i, each in enumerate(results)}
    return named | {f"written argument {i}": each for i, each in enumerate(changed)}


def _moved(value: Any, where: torch.device) -> Any:
    """A view keeps its strides and its alignment."""
    if not isinstance(value, Tensor):
        return [_moved(each, where) for each in value] if isinstance(value, list) else value
    whole = value.new_empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(where)
    return whole.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


class MismatchError(KernelError):
    """A failed check at first use."""

    fault = ""


def passes_first_use(op: "Op", case: Case | None, device: Device, where: torch.device) -> bool:
    """Checks one case, or all of the op's, on hardware that twin8's tests have never run on.

    It gives False if that must wait, during a graph capture.
    """
    if device.target.is_unproven:
        if is_capturing(where):
            return False
        _check_once(op, case, device, where)
    return True


@functools.cache
def _check_once(op: "Op", case: Case | None, device: Device, where: torch.device) -> None:
    """A pass is remembered. A failure is not, so it stops every later call too."""
    for each in [case] if case else op.cases(device.target):
        if fault := mismatch(op, each, device, where):
            error = MismatchError(
                f"twin8's kernels failed their first check on {device.target.card} "
                f"({device.target.arch}): {op.name}, {each.arguments}: {fault}. {REFERENCE_HINT} "
                "Please report this with the output of `twin8 selftest`."
            )
            error.fault = fault
            raise error
