"""Chart axes and coordinates. The HTML templates draw the charts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

WIDTH, HEIGHT = 520, 280
LEFT, RIGHT, TOP, BOTTOM = 56, WIDTH - 20, 20, HEIGHT - 42
_TICK_COUNT = 5


@dataclass(frozen=True)
class Axis:
    """Maps a value to a pixel coordinate when called. The first and last ticks are at `start` and `end`."""

    title: str
    ticks: list[float]
    start: float
    end: float
    logarithmic: bool

    def __call__(self, value: float) -> float:
        values = self.ticks[0], self.ticks[-1], value
        low, high, position = map(math.log, values) if self.logarithmic else values
        return round(self.start + (position - low) / (high - low) * (self.end - self.start), 1)


def create_x_axis(title: str, values: Iterable[float], *, logarithmic: bool = False, integer: bool = False) -> Axis:
    return Axis(title, _compute_ticks(list(values), logarithmic, integer), LEFT, RIGHT, logarithmic)


def create_y_axis(title: str, values: Iterable[float], *, logarithmic: bool = False, integer: bool = False) -> Axis:
    return Axis(title, _compute_ticks(list(values), logarithmic, integer), BOTTOM, TOP, logarithmic)


def _compute_ticks(values: list[float], logarithmic: bool, integer: bool) -> list[float]:
    """Return round tick values whose range contains `values`."""
    low, high = min(values), max(values)
    if logarithmic:
        powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
        ticks = [digit * 10.0**power for power in powers for digit in ((1, 2, 5) if high < 100 * low else (1,))]
        first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick > high)
        return [tick for tick in ticks if first <= tick <= last]
    min_step = max((high - low) / _TICK_COUNT, 1 if integer else 1e-3)
    step = next(s for digit in (1, 2, 5, 10) if (s := digit * 10.0 ** math.floor(math.log10(min_step))) >= min_step)
    first = math.floor(low / step)
    return [round(index * step, 9) for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
