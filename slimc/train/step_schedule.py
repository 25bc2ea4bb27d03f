"""A step schedule that adapts to a time limit and can be replayed without a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

Forecasts = tuple[tuple[int, int], ...]
_REVISION_TOLERANCE = 0.05  # fraction of the remaining steps


@dataclass
class StepSchedule:
    """Maps a step to progress in [0, 1] through `forecasts`, a list of (start step, predicted final step).

    Elapsed time only revises the forecast or ends the run early, so `forecasts` is sufficient for a replay.
    """

    forecasts: list[Sequence[int]] = field(default_factory=list)
    last_measurement: Sequence[float] = (0, 0.0)  # step and elapsed seconds at the last speed measurement

    @classmethod
    def from_record(cls, steps: int | None, recorded: Forecasts | None) -> StepSchedule:
        """Restore `recorded` if its last entry is (`steps`, `steps`). Otherwise return the linear default schedule."""
        if recorded and recorded[-1] == (steps, steps):
            return cls(list(recorded[:-1]))
        return cls([] if steps is None else [(0, steps)])

    def to_record(self, steps: int) -> Forecasts | None:
        """Return the forecasts for a replay, or None if they equal the default schedule for `steps` steps."""
        forecasts = tuple((start, end) for start, end in self.forecasts if start < steps)
        return None if not steps or forecasts == ((0, steps),) else (*forecasts, (steps, steps))

    def compute_progress(self, step: int) -> float:
        progress = 0.0
        forecasts = [forecast for forecast in self.forecasts if forecast[0] <= step]
        stops = [*(start for start, _ in forecasts), step][1:]
        for (start, end), stop in zip(forecasts, stops, strict=True):
            progress = 1.0 if stop >= end else progress + (1 - progress) * (stop - start) / (end - start)
        return progress

    def update_forecast(self, step: int, elapsed: float, seconds: float, max_steps: int | None) -> None:
        """Predict the final step from the measured speed and the limits `seconds` and `max_steps`.

        Measurements are most frequent at the start, when the speed is uncertain, and near the end.
        """
        last_step, last_elapsed = self.last_measurement
        end = self.forecasts[-1][1] if self.forecasts else math.inf
        next_step, next_elapsed = (
            min(2 * last_step, last_step + (end - last_step) / 3),
            last_elapsed + (seconds - last_elapsed) / 3,
        )
        if not last_step < step < end or (step < next_step and elapsed < next_elapsed):
            return
        self.last_measurement = step, elapsed
        remaining_steps = round((seconds - elapsed) * (step - last_step) / max(elapsed - last_elapsed, 1e-9))
        # Allow at least 2 more steps, so that one slow step does not end a run that still has time.
        forecast = int(min(step + max(2, remaining_steps), max_steps or math.inf))
        if abs(forecast - end) > _REVISION_TOLERANCE * (forecast - step):
            self.forecasts.append((step, forecast))
