"""The arithmetic of a mix: how much of each component is taken, and where its clock starts."""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_GOLDEN = (math.sqrt(5) - 1) / 2


def phases(weights: Sequence[Fraction]) -> list[float]:
    """Offsets in (0, 1) that keep components of like weight from all falling due together."""
    counts, seen, result = Counter(weights), Counter[Fraction](), []
    ranks = {weight: rank for rank, weight in enumerate(sorted(counts, reverse=True))}
    for weight in weights:
        shift = 0.01 + 0.98 * ((0.5 + ranks[weight] * _GOLDEN) % 1)
        result.append((seen[weight] + shift) / counts[weight])
        seen[weight] += 1
    return result


def amounts(
    weights: Sequence[Fraction], totals: Sequence[int], size: int | str, by_rows: bool
) -> list[int]:
    """The rows or tokens to take from each component. `size` is a count, longest or shortest."""
    if isinstance(size, int):
        if by_rows:
            return _first_rows(weights, size)
        return [round(size * weight / sum(weights)) for weight in weights]
    choose = max if size == "longest" else min
    ticks = choose(total / weight for total, weight in zip(totals, weights, strict=True))
    if not by_rows:
        return [round(ticks * weight) for weight in weights]
    if ticks >= 1 and all(weight.denominator == 1 for weight in weights):
        ticks = Fraction(math.floor(ticks))  # Whole cycles only, so that the ratio is exact.
    return _rows_by(ticks, weights, phases(weights))


def _rows_by(time: Fraction, weights: Sequence[Fraction], offsets: Sequence[float]) -> list[int]:
    """Row k of a component falls due at (k + phase) / weight."""
    pairs = zip(weights, offsets, strict=True)
    return [math.ceil(time * weight - Fraction(phase)) for weight, phase in pairs]


def _first_rows(weights: Sequence[Fraction], count: int) -> list[int]:
    offsets = phases(weights)
    # Each component is within one row of its share, so this time is a little early.
    taken = _rows_by(max(count - len(weights), 0) / sum(weights, Fraction()), weights, offsets)
    due = [(taken[at] + offsets[at]) / float(weight) for at, weight in enumerate(weights)]
    for _ in range(count - sum(taken)):
        at = due.index(min(due))
        taken[at] += 1
        due[at] = (taken[at] + offsets[at]) / float(weights[at])
    return taken
