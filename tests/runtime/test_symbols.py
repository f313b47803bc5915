"""Symbols against Python's own integers."""

import functools
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twin8.common.tensor import ceil_div
from twin8.runtime.symbols import Scope, Symbol, are_disjoint, bucket, example, known

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
BOUNDS = [(2, 1), (0, 16), (-40, 1)]  # of each leaf: its least value, and what divides it

leaf_values = st.tuples(*(st.integers(least, 40).map(step.__mul__) for least, step in BOUNDS))
divisors = st.sampled_from([1, 2, 3, 4, 16, 32, "0"])  # a string names a leaf
steps = st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv])
expressions = st.recursive(
    st.sampled_from("012") | st.sampled_from([-16, -1, 0, 1, 2, 3, 16]),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, divisors)
    ),
    max_leaves=6,
)


def computed(expression, leaves):
    if isinstance(expression, tuple):
        return expression[0](*(computed(each, leaves) for each in expression[1:]))
    return leaves[int(expression)] if isinstance(expression, str) else expression


def leaves_of(values):
    scope = Scope()
    return scope, [scope.leaf(value, *bounds) for value, bounds in zip(values, BOUNDS, strict=True)]


def at_launch(number, values):
    """As an executor would compute it for another call. Leaves are a scope's first symbols."""
    if type(number) is not Symbol:
        return number
    if not number.parts:
        return values[int(number.name[1:])]
    return eval(number.template.format(*(f"({at_launch(each, values)})" for each in number.parts)))


def holds(scope, values):
    fixed = all(at_launch(s := scope.symbols[name], values) == s.value for name in scope.fixed)
    return fixed and all(at_launch(test, values) == was for test, was in scope.conditions.values())


@settings(max_examples=500)
@given(expressions, leaf_values, leaf_values)
def test_arithmetic_is_right_for_any_later_call_and_assumes_nothing(expression, first, later):
    scope, leaves = leaves_of(first)
    result, expected = computed(expression, leaves), computed(expression, later)
    assert example(result) == computed(expression, first)
    assert at_launch(result, later) == expected
    assert not scope.conditions
    assert not scope.fixed
    if type(result) is Symbol:
        assert expected >= result.least
        assert expected % result.multiple == 0


@given(st.lists(st.tuples(steps, st.integers(1, 48)), max_size=6), leaf_values, leaf_values)
def test_a_chain_of_constants_is_folded_to_the_same_value(chain, first, later):
    for leaf in "012":
        expression = functools.reduce(lambda inner, step: (step[0], inner, step[1]), chain, leaf)
        result = computed(expression, leaves_of(first)[1])
        assert at_launch(result, later) == computed(expression, later)


def test_nested_ceiling_divisions_become_one():
    rows = Scope().leaf(768, 2)
    total, divisor = ceil_div(ceil_div(rows * 1024 * 2, 16), 4096).parts
    assert (total.parts[0] is rows, total.parts[1], divisor) == (True, 31, 32)


@settings(max_examples=500)
@given(st.sampled_from(COMPARISONS), expressions, expressions, leaf_values, leaf_values)
def test_a_plan_holds_only_where_its_comparisons_would_be_the_same(compare, a, b, first, later):
    scope, leaves = leaves_of(first)
    answer = computed((compare, a, b), leaves)
    assert answer is computed((compare, a, b), first)
    assert holds(scope, first)
    assert holds(scope, later) <= (answer is computed((compare, a, b), later))


def test_int_fixes_a_size_and_what_follows_from_it():
    scope, (size, other, _) = leaves_of((6, 32, 0))
    doubled = 2 * size
    assert int(size) == 6
    assert (type(known(doubled)), type(known(doubled + other))) == (int, Symbol)
    assert (holds(scope, (6, 48, 1)), holds(scope, (7, 32, 0))) == (True, False)


def test_a_symbol_is_no_key():
    with pytest.raises(TypeError, match="unhashable"):
        hash(Scope().leaf(3))


@given(st.integers(2, 2**20), st.floats(0.7, 1.4))
def test_a_bucket_holds_for_exactly_its_range(count, ratio):
    scope, other = Scope(), max(round(count * ratio), 2)
    end = bucket(scope.leaf(count, 2))
    assert count <= end <= max(count + 63, 1.25 * count)
    assert (holds(scope, [end]), holds(scope, [end + 1])) == (True, False)
    assert holds(scope, [other]) == (bucket(other) == end)


@given(*[st.lists(st.integers(0, 5), min_size=4, max_size=4)] * 2)
def test_disjoint_addresses_are_one_condition(first, later):
    scope = Scope()
    leaves = [*map(scope.leaf, first)]
    was, now = ({*values[:2]}.isdisjoint(values[2:]) for values in (first, later))
    assert are_disjoint(leaves[:2], leaves[2:]) == was
    assert len(scope.conditions) == 1
    assert holds(scope, later) == (was == now)
