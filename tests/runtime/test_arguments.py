"""A launch whose arguments differ from its kernel's source is an error before anything runs."""

import pytest
import torch

from tests.runtime import support
from tests.runtime.support import add_scaled, with_kernels
from twin8.common.errors import KernelError

pytestmark = with_kernels


def without(fields, name):
    return {key: value for key, value in fields.items() if key != name}


def with_terms(**changes):
    return lambda a: a | {"terms": a["terms"] | changes}


MISMATCHES = {
    r"takes \(x, y, out, terms\), but its launch gives \(x, out": lambda a: without(a, "y"),
    r"but its launch gives \(x, y, out, terms, z\)": lambda a: a | {"z": 1},
    r"terms has more fields than": lambda a: a | {"terms": without(a["terms"], "counts")},
    r"no member.*offset": with_terms(offset=1),
    r"terms.counts has 1 elements": with_terms(counts=[1, 2]),
    r"terms.factor has no elements": with_terms(factor=[1.0]),
    r"terms.counts is 8-byte signed .* given float": with_terms(counts=[1.5]),
    r"add_scaled.y is a pointer to 4-byte float .* given int": lambda a: a | {"y": 64},
    r"x is a pointer to .* given torch.int32": lambda a: a | {"x": a["x"].view(torch.int32)},
    r"factor is 4-byte float .* torch.float32": lambda a: with_terms(factor=a["x"])(a),
}


def add_with(edit, backend, monkeypatch):
    monkeypatch.setattr(support, "arguments_of", lambda *a, of=support.arguments_of: edit(of(*a)))
    return add_scaled(backend.tensor([1, 2]), backend.tensor([10, 20]), 2.0)


@pytest.mark.parametrize("message", MISMATCHES, ids=range(len(MISMATCHES)))
def test_a_mismatch_is_named(backend, launches, monkeypatch, message):
    with pytest.raises(KernelError, match=message):
        add_with(MISMATCHES[message], backend, monkeypatch)
    assert not launches


def test_arguments_and_fields_go_by_name_and_not_by_order(backend, launches, monkeypatch):
    def backwards(value):
        is_struct = isinstance(value, dict)
        return {key: backwards(value[key]) for key in reversed(value)} if is_struct else value

    assert add_with(backwards, backend, monkeypatch).tolist() == [21, 42]
    assert launches == ["add_scaled"]
