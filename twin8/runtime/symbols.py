"""Numbers that a plan leaves open until its launch, such as a count of tokens.

Planning code treats a `Symbol` as an int. Arithmetic on it builds an expression. A comparison is
answered for the call at hand, and the answer becomes a condition of the plan. `int()` fixes it. A
plan therefore holds for exactly the calls that would have been planned alike.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from twin8.common.tensor import ceil_div

_OPERATORS = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv},
    **{"%": operator.mod, "==": operator.eq, "<": operator.lt, ">": operator.gt},
}


class Scope:
    """The symbols of one plan, and what the plan has assumed about them."""

    def __init__(self) -> None:
        self.symbols: dict[object, Symbol] = {}
        self.conditions: dict[str, tuple[Symbol, bool]] = {}
        self.fixed: set[str] = set()  # the names of leaves
        self.bounded: set[str] = set()  # those whose least value has answered a comparison

    def leaf(self, value: float, least: float = -math.inf, multiple: int = 1) -> Any:
        symbol = Symbol(self, value, "", (), least, multiple)
        return self.symbols.setdefault(symbol.name, symbol)

    def applied(self, template: str, parts: Sequence[Any], value: Any, *bounds: Any) -> "Symbol":
        """`template` is Python, with `{}` for each part. Equal expressions are one object."""
        key = template, *(each.name if type(each) is Symbol else each for each in parts)
        if key not in self.symbols:
            self.symbols[key] = Symbol(self, value, template, tuple(parts), *bounds)
        return self.symbols[key]

    def assume(self, template: str, parts: Sequence[Any], holds: bool) -> bool:
        test = self.applied(template, parts, holds)
        self.conditions[test.name] = test, holds
        return holds


def known(number: Any) -> Any:
    """A plain number, if it is one or has been fixed."""
    return number.value if type(number) is Symbol and number.is_fixed else number


def example(number: Any) -> Any:
    """Its value in the call at hand, with no condition: only for choices that change no result."""
    return number.value if type(number) is Symbol else number


def _arithmetic(sign: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, b: _combined(sign, a, b), lambda a, b: _combined(sign, b, a)


class Symbol:
    def __init__(
        self,
        scope: Scope,
        value: Any,
        template: str,
        parts: tuple[Any, ...],
        least: float = -math.inf,
        multiple: int = 1,
    ) -> None:
        self.scope, self.value, self.template, self.parts = scope, value, template, parts
        self.least, self.multiple = least, multiple  # these spare most conditions
        self.name = f"s{len(scope.symbols)}"
        within = (each.leaves for each in parts if type(each) is Symbol)
        self.leaves: set[str] = set().union(*within) if parts else {self.name}

    @property
    def is_fixed(self) -> bool:
        return self.leaves <= self.scope.fixed

    __add__, __radd__ = _arithmetic("+")
    __sub__, __rsub__ = _arithmetic("-")
    __mul__, __rmul__ = _arithmetic("*")
    __floordiv__, __rfloordiv__ = _arithmetic("//")
    __mod__, __rmod__ = _arithmetic("%")
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return 0 - self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (int, float, Symbol)) and _compared("==", self, other)

    def __lt__(self, other: Any) -> bool:
        return _compared("<", self, other)

    def __gt__(self, other: Any) -> bool:
        return _compared(">", self, other)

    def __le__(self, other: Any) -> bool:
        return not self > other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __bool__(self) -> bool:
        return not _compared("==", self, 0)

    def __index__(self) -> Any:
        _compared("==", self, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


def _compared(sign: str, a: Any, b: Any) -> bool:
    a, b = known(a), known(b)
    holds: bool = _OPERATORS[sign](example(a), example(b))
    symbol, other = (a, b) if type(a) is Symbol else (b, a)
    if type(symbol) is not Symbol or symbol is other:
        return holds
    if type(other) is Symbol or other >= symbol.least:
        if sign == "==" and holds and type(other) is not Symbol and not symbol.parts:
            symbol.scope.fixed.add(symbol.name)
        else:
            symbol.scope.assume(f"{{}} {sign} {{}}", (a, b), holds)
    else:
        symbol.scope.bounded |= symbol.leaves
    return holds


def _combined(sign: str, a: Any, b: Any) -> Any:
    a, b = known(a), known(b)
    if sign in "+*" and (type(a) is not Symbol or (type(b) is Symbol and b.name < a.name)):
        a, b = b, a
    value = _OPERATORS[sign](example(a), example(b))
    if type(a) is not Symbol and type(b) is not Symbol:
        return value
    if isinstance(b, int):
        if sign in "+-" and a.template == "{} + {}" and isinstance(a.parts[1], int):
            return a.parts[0] + _OPERATORS[sign](a.parts[1], b)
        if b == (sign in ("*", "//")) and sign != "%":
            return a
        if (sign == "*" and b == 0) or (sign == "%" and a.multiple % b == 0):
            return 0
        if sign == "%" and a.template == "{} + {}" and a.parts[0].multiple % b == 0:
            return a.parts[1] % b
        if (shorter := _folded(sign, a, b)) is not None:
            return shorter
    scope = (a if type(a) is Symbol else b).scope
    return scope.applied(f"{{}} {sign} {{}}", (a, b), value, *_bounds(sign, a, b))


def _folded(sign: str, a: Symbol, b: int) -> Any:
    """Merges b into the constant that a ends with, if it can. Each operation costs every call."""
    if not (type(a.value) is int and a.parts and isinstance(last := a.parts[-1], int) and b > 0):
        return None
    first, inner = a.parts[0], a.template.strip("{} ")
    if inner == sign and sign in ("*", "//"):
        return _OPERATORS[sign](first, last * b)
    if (inner, sign) == ("*", "//") and (shared := math.gcd(last, b)) > 1:
        return first * (last // shared) // (b // shared)
    if (inner, sign) == ("+", "//") and first.parts and isinstance(by := first.parts[1], int):
        if first.template == "{} // {}" and by > 0:
            return (first.parts[0] + last * by) // (by * b)
        if first.template == "{} * {}" and (shared := math.gcd(by, b)) > 1:
            return (first // shared + last // shared) // (b // shared)
    return None


def _bounds(sign: str, *parts: Any) -> tuple[float, int]:
    """The least that the result can be, and a number that divides it."""
    (a, of_a), (b, of_b) = (
        (each.least, each.multiple) if type(each) is Symbol else (each, each) for each in parts
    )
    is_by_number = isinstance(parts[1], int)
    if not (isinstance(of_a, int) and isinstance(of_b, int)):
        return -math.inf, 1
    if sign in "+-":
        least = _OPERATORS[sign](a, b) if sign == "+" or is_by_number else -math.inf
        return least, math.gcd(of_a, of_b)
    if min(a, b) < 0:
        return -math.inf, 1
    if sign == "*":
        return a * b, of_a * of_b
    return a // b if sign == "//" and is_by_number else 0, 1


def are_disjoint(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """With one condition, and not one for each pair."""
    holds = {*map(example, first)}.isdisjoint(map(example, second))
    if not (first and second and type(first[0]) is Symbol):
        return holds
    template = f"{{{{{'{},' * len(first)}}}}}.isdisjoint(({'{},' * len(second)}))"
    return first[0].scope.assume(template, (*first, *second), holds)


def bucket(count: int) -> int:
    """The end of the range that a count lies in. What is chosen from it suits the whole range.

    The ranges end at powers of two up to 64, then every 64 up to 512, then four times an octave.
    """
    octave = 1 << (example(count) - 1).bit_length()
    step = max(octave // 8, min(octave // 2, 64), 1)
    end = ceil_div(example(count), step) * step
    _ = end - step < count <= end  # which makes the range a condition of the plan
    return end
