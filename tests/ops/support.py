"""Checks that the tests of several ops share."""

import torch

import twin8
from twin8.common.target import Target
from twin8.runtime.conformance import kernels_of
from twin8.runtime.plan import Launch, plan_of

UNPROVEN = [Target("gfx942", 304), Target("sm_89", 142)]  # with waves of 64 and of 32


def assert_rounded_once(got, expected):
    """To its own dtype, after arithmetic in fp32. `expected` is in float64."""
    floor = 2e-5 * expected.abs().max().item() + torch.finfo(got.dtype).tiny
    torch.testing.assert_close(
        got.double().cpu(), expected, rtol=torch.finfo(got.dtype).eps / 2, atol=floor
    )


def assert_same_on_every_run(backend, call):
    runs = [call(), call()]
    if backend.name in ("gfx942", "sm_90"):
        with twin8.emulate(backend.name, reverse_lanes=True):
            runs.append(call())
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def assert_first_check_covers(op, arguments, target):
    """It runs every kernel of the call. A second plan asks for equal cases, which have passed."""
    plan, again = (plan_of(*op.split(arguments), target) for _ in range(2))
    launched = {step.spec for step in plan.steps if isinstance(step, Launch)}
    assert launched
    assert launched <= {spec for case in plan.cases for spec in kernels_of(*case, target)}
    assert plan.cases == again.cases


def assert_passes_opcheck(op, arguments, **options):
    verdicts = torch.library.opcheck(
        getattr(torch.ops.twin8, op.name).default, arguments, **options
    )
    assert set(verdicts.values()) == {"SUCCESS"}
