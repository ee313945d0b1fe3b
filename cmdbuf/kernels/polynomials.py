"""Integer polynomials over named symbols stand for the addresses and loop bounds of a kernel."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import attrs

Monomial = tuple[str, ...]
Range = tuple[int, int]  # the least and the greatest value
_MAX_TERMS, _MAX_DEGREE, _MAX_FACTOR = 32, 6, 2**64


@attrs.frozen(cache_hash=True)
class Polynomial:
    """A polynomial that equals what the kernel works out, modulo 2**32.

    Unless it `wraps`, the two are equal in all of their bits.
    """

    terms: frozenset[tuple[Monomial, int]]
    wraps: bool = False

    @classmethod
    def of(cls, value: int | str) -> "Polynomial":
        return _sum([((value,), 1) if isinstance(value, str) else ((), value)])

    @property
    def symbols(self) -> set[str]:
        return {symbol for monomial, _ in self.terms for symbol in monomial}

    @property
    def constant(self) -> int | None:
        return None if self.symbols else sum(factor for _, factor in self.terms)

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return _sum([*self.terms, *other.terms], self.wraps or other.wraps)

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        terms = ((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in other.terms)
        return _sum(terms, self.wraps or other.wraps)

    def if_small(self) -> "Polynomial | None":
        """Return the polynomial, or None if it is too large to keep the analysis linear."""
        is_small = all(len(m) <= _MAX_DEGREE and abs(f) <= _MAX_FACTOR for m, f in self.terms)
        return self if is_small and len(self.terms) <= _MAX_TERMS else None

    def widened(self) -> "Polynomial":
        """Convert from 32 bits to 64. Arithmetic may have wrapped; a lone symbol or number not."""
        is_lone = all(f == len(m) == 1 or (not m and 0 <= f < 2**31) for m, f in self.terms)
        return self if is_lone and len(self.terms) <= 1 else Polynomial(self.terms, True)

    def substituted(self, values: Mapping[str, "Polynomial | None"]) -> "Polynomial | None":
        """Replace symbols with values. Return None if one is unknown, or the result too large."""
        total = Polynomial(frozenset(), self.wraps)
        for monomial, factor in self.terms:
            product: Polynomial | None = Polynomial.of(factor)
            for symbol in monomial:
                value = values.get(symbol, Polynomial.of(symbol))
                product = product and value and (product * value).if_small()
            if product is None:
                return None
            total += product
        return total.if_small()

    def given(self, ranges: Mapping[str, Range]) -> dict[Monomial, int]:
        """Return the terms that are left when each symbol with just one value is given it."""
        left: Counter[Monomial] = Counter()
        for monomial, factor in self.terms:
            fixed = [s for s in monomial if s in ranges and ranges[s][0] == ranges[s][1]]
            free = tuple(symbol for symbol in monomial if symbol not in fixed)
            left[free] += factor * math.prod(ranges[symbol][0] for symbol in fixed)
        return {monomial: factor for monomial, factor in left.items() if factor}


def range_of(terms: Mapping[Monomial, int], ranges: Mapping[str, Range]) -> Range | None:
    """Return the range of the terms that `given` left, or None if a symbol has no range.

    Their symbols are never negative.
    """
    if any(symbol not in ranges for monomial in terms for symbol in monomial):
        return None
    ends = [
        [factor * math.prod(ranges[symbol][end] for symbol in monomial) for end in (0, 1)]
        for monomial, factor in terms.items()
    ]
    return sum(map(min, ends)), sum(map(max, ends))


def _sum(terms: Iterable[tuple[Monomial, int]], wraps: bool = False) -> Polynomial:
    total: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        total[monomial] += factor
    return Polynomial(frozenset(term for term in total.items() if term[1]), wraps)
