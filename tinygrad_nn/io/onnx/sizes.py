"""Symbolic sizes, and their interpolation from traces at several values of the dynamic axes.

A size is a polynomial with integer coefficients. Its factors are the dynamic axes, and the quotients that
strides derive from them. Each term has at most one factor for each axis.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...autograd.arrays import Array
from .errors import ExportError

_PRIME = 2**31 - 1  # the modulus of the interpolation, which is therefore exact in int64
_MAX_TERMS = 128
_TRACEABLE_POINT_COUNT = 1024
_POINT_COUNT = 2**14


class Axis(NamedTuple):
    """A dynamic axis. `locations` are the (input index, axis index) pairs that share its length."""

    name: str
    locations: tuple[tuple[int, int], ...]

    def __str__(self) -> str:
        return self.name


class Quotient(NamedTuple):
    dividend: Size
    divisor: int

    def __str__(self) -> str:
        return f"(({self.dividend})//{self.divisor})"


type Term = tuple[Axis | Quotient, ...]  # a product of factors
type Point = Mapping[Axis, Any]  # the length of each axis, or an array of lengths


@dataclass(frozen=True)
class Size:
    """Σ coefficient · term. A size that is constant is an `int` instead."""

    terms: tuple[tuple[Term, int], ...]

    def __add__(self, other: Size | int) -> Size | int:
        coefficients = Counter(get_coefficients(self))
        coefficients.update(get_coefficients(other))
        return make_size(coefficients)

    __radd__ = __add__

    def __neg__(self) -> Size:
        return Size(tuple([(term, -coefficient) for term, coefficient in self.terms]))

    def __str__(self) -> str:
        products = [
            "*".join(map(str, term if coefficient == 1 and term else (coefficient, *term)))
            for term, coefficient in reversed(self.terms)
        ]
        return "+".join(products).replace("+-", "-")


def make_size(coefficients: Mapping[Term, int]) -> Size | int:
    terms = sorted([item for item in coefficients.items() if item[1]], key=repr)
    return Size(tuple(terms)) if any(term for term, _ in terms) else coefficients.get((), 0)


def get_coefficients(size: Size | int) -> dict[Term, int]:
    return dict(size.terms) if isinstance(size, Size) else {(): int(size)}


def get_axes(*values: Size | Quotient | Axis | int) -> set[Axis]:
    """The axes on which any of `values` depends."""
    axes: set[Axis] = set()
    for value in values:
        if isinstance(value, Size):
            axes.update(*[get_axes(*term) for term, _ in value.terms])
        elif isinstance(value, Quotient):
            axes |= get_axes(value.dividend)
        elif isinstance(value, Axis):
            axes.add(value)
    return axes


def evaluate_size(value: Size | Quotient | Axis | int, point: Point) -> Any:
    if isinstance(value, Size):
        return sum(
            math.prod([evaluate_size(factor, point) for factor in term], start=coefficient)
            for term, coefficient in value.terms
        )
    if isinstance(value, Quotient):
        return evaluate_size(value.dividend, point) // value.divisor
    return point[value] if isinstance(value, Axis) else value


def is_nonnegative(size: Size | int) -> bool:
    """Whether `size` is provably >= 0 if each axis has length >= 1."""
    factors_are_nonnegative = all(
        is_nonnegative(factor.dividend)
        for term in get_coefficients(size)
        for factor in term
        if isinstance(factor, Quotient)
    )
    is_increasing = all(coefficient > 0 for term, coefficient in get_coefficients(size).items() if term)
    return (
        factors_are_nonnegative
        and is_increasing
        and evaluate_size(size, dict.fromkeys(get_axes(size), 1)) >= 0
    )


class Interpolator:
    """Selects `points` whose values determine a size uniquely, and recovers the size from those values.

    This is Gaussian elimination over random points. Each term is reduced by the earlier ones, and the first
    point where it is not 0 is its pivot. Two further points, at the ends of `ranges`, test each result.
    A range with a step restricts its axis to that residue class. `constraints` are >= 0 exactly there.
    """

    def __init__(self, ranges: Mapping[Axis, range]) -> None:
        rng = np.random.default_rng(0)
        self._grid = {}
        for axis, lengths in ranges.items():
            traceable = rng.choice(lengths, _TRACEABLE_POINT_COUNT)
            offsets = lengths.step * rng.integers(_PRIME // lengths.step, size=_POINT_COUNT - len(traceable))
            self._grid[axis] = np.append(traceable, lengths.start + offsets)
        self.points: list[Point] = [
            {axis: lengths[end] for axis, lengths in ranges.items()} for end in (-1, 0)
        ]
        self._terms: list[Term] = []
        # For each term, its pivot and its reduced row: the values on the grid, and then the coefficients.
        self._rows: list[tuple[int, Array]] = []
        self._add_term(())
        self.constraints: list[Size | int] = []
        for axis, lengths in ranges.items():
            if lengths.step == 1:
                self.add_factor(axis)
                continue
            # In terms of this quotient, sizes such as length // 2 have integer coefficients.
            quotient = Quotient(Size((((axis,), 1),)), lengths.step)
            self.add_factor(quotient)
            excess: dict[Term, int] = {
                (axis,): 1,
                (quotient,): -lengths.step,
                (): -(lengths.start % lengths.step),
            }
            self.constraints += [
                make_size({term: sign * n for term, n in excess.items()}) for sign in (1, -1)
            ]

    def add_factor(self, factor: Axis | Quotient) -> None:
        """Allow `factor` in sizes, which may extend `points`."""
        for term in list(self._terms):
            if get_axes(*term).isdisjoint(get_axes(factor)):
                self._add_term((*term, factor))

    def _add_term(self, term: Term) -> None:
        if len(self._terms) == _MAX_TERMS:
            raise ExportError(f"its sizes have more than {_MAX_TERMS} terms. Make fewer axes dynamic.")
        row = np.zeros(_POINT_COUNT + _MAX_TERMS, np.int64)
        row[:_POINT_COUNT] = row[_POINT_COUNT + len(self._terms)] = 1
        for factor in term:
            row[:_POINT_COUNT] = row[:_POINT_COUNT] * (evaluate_size(factor, self._grid) % _PRIME) % _PRIME
        row = (row - self._combine_rows([int(row[pivot]) for pivot, _ in self._rows])) % _PRIME
        if not row[:_POINT_COUNT].any():  # the term is a sum of others, as (n + 1) // 2 is of n and n // 2
            return
        pivot = int(np.flatnonzero(row)[0])
        if pivot >= _TRACEABLE_POINT_COUNT:
            raise ExportError(
                f"the lengths that can be traced do not determine {term[-1]}. Use a longer example."
            )
        self._terms.append(term)
        self._rows.append((pivot, row * pow(int(row[pivot]), -1, _PRIME) % _PRIME))
        self.points.append({axis: int(lengths[pivot]) for axis, lengths in self._grid.items()})

    def _combine_rows(self, values: Sequence[int]) -> Array:
        """The linear combination of the rows that has `values` at the pivots."""
        total = np.zeros(_POINT_COUNT + _MAX_TERMS, np.int64)
        for (pivot, row), value in zip(self._rows, values, strict=True):
            if weight := (int(value) - int(total[pivot])) % _PRIME:
                total = (total + weight * row) % _PRIME
        return total

    def interpolate(self, values: Sequence[int]) -> Size | int | None:
        """The size that has `values` at `points`, if there is one."""
        residues = self._combine_rows(values[2:])[_POINT_COUNT:]
        coefficients = np.where(residues > _PRIME // 2, residues - _PRIME, residues).tolist()
        size = make_size(dict(zip(self._terms, coefficients, strict=False)))
        return size if [evaluate_size(size, point) for point in self.points] == list(values) else None
