"""Integer polynomials over named symbols: the addresses and trip counts of a kernel."""

from collections import Counter
from collections.abc import Iterable, Mapping

import attrs

Monomial = tuple[str, ...]


@attrs.frozen(cache_hash=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, int]]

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
        return _sum([*self.terms, *other.terms])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * Polynomial.of(-1)

    def __mul__(self, other: "Polynomial") -> "Polynomial":
        return _sum((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in other.terms)

    def given(self, values: Mapping[str, int]) -> dict[Monomial, int]:
        """The terms that are left when `values` are put in; none has a factor of 0."""
        left: dict[Monomial, int] = {}
        for monomial, factor in self.terms:
            for symbol in monomial:
                factor *= values.get(symbol, 1)
            unknown = tuple(symbol for symbol in monomial if symbol not in values)
            left[unknown] = left.get(unknown, 0) + factor
        return {monomial: factor for monomial, factor in left.items() if factor}


def _sum(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    total: Counter[Monomial] = Counter()
    for monomial, factor in terms:
        total[monomial] += factor
    return Polynomial(frozenset(term for term in total.items() if term[1]))
