"""Marks for `torch.compile`. Its own would import Dynamo with twin8, which takes a second."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
