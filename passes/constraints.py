"""The user's limits, and the one rule by which passes compare a latency with its budget."""

import math
from dataclasses import dataclass

# A fraction of the latency budget that is left for timing noise and drift.
_LATENCY_MARGIN = 0.035


@dataclass(frozen=True)
class Constraints:
    max_drop: float  # in points of the metric, or of agreement if there are no labels
    latency_ms: float | None = None
    percentile: float = 50
    prune: float | None = None
    keep_resolution: bool = False
    max_bytes: int | None = None
    max_parameters: int | None = None
    max_class_drop: float | None = None  # in points, for each class
    other_latency_budgets: tuple[float, ...] = ()  # in ms; each gets a file of its own

    @property
    def latency_budgets(self) -> tuple[float, ...]:
        return () if self.latency_ms is None else (self.latency_ms, *self.other_latency_budgets)

    @property
    def has_budget(self) -> bool:
        return (self.latency_ms, self.max_bytes, self.max_parameters) != (None, None, None)

    @property
    def fixes_pruning_amount(self) -> bool:
        """Whether `prune` or a budget sets how much must be removed, so that no pass may remove less."""
        return self.prune is not None or self.has_budget

    @property
    def max_planned_ms(self) -> float:
        """The largest latency that a pass accepts: one margin inside `latency_ms`."""
        return math.inf if self.latency_ms is None else (1 - _LATENCY_MARGIN) * self.latency_ms

    @property
    def target_ms(self) -> float:
        """The latency to prune to: one margin inside `max_planned_ms`, so that a retiming still fits."""
        return (1 - _LATENCY_MARGIN) * self.max_planned_ms

    def fits_latency(self, ms: float) -> bool:
        return ms <= self.max_planned_ms
