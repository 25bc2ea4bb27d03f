"""Time-limited step schedules, tested with a simulated clock."""

import pytest

from slimc.train.step_schedule import StepSchedule


def simulate_schedule(step_seconds, seconds, max_steps=None):
    schedule, elapsed, progress_values = StepSchedule.from_record(max_steps, None), 0.0, []
    while elapsed < seconds:
        schedule.update_forecast(len(progress_values), elapsed, seconds, max_steps)
        if (progress := schedule.compute_progress(len(progress_values))) >= 1:
            break
        elapsed += step_seconds(len(progress_values))
        progress_values.append(progress)
    return progress_values, elapsed, schedule.to_record(len(progress_values))


@pytest.mark.parametrize("max_steps", [None, 10**6])
@pytest.mark.parametrize(
    "step_seconds",
    [lambda n: 0.1, lambda n: 0.1 if n else 20, lambda n: 0.5 if n < 150 else 0.1, lambda n: 0.1 if n < 700 else 0.4],
    ids=["steady", "slow start", "speeds up", "slows down"],
)
def test_schedule_with_varying_speed_fills_time_and_replays_exactly(step_seconds, max_steps):
    progress_values, elapsed, record = simulate_schedule(step_seconds, 100, max_steps)
    assert elapsed == pytest.approx(100, abs=0.5)
    assert progress_values == sorted(progress_values) and progress_values[-1] > 0.97
    assert len(record) < 10
    assert (
        list(map(StepSchedule.from_record(len(progress_values), record).compute_progress, range(len(progress_values))))
        == progress_values
    )


def test_schedule_with_spare_time_has_no_record():
    progress_values, _, record = simulate_schedule(lambda n: 0.1, 100, max_steps=50)
    assert (progress_values, record) == ([n / 50 for n in range(50)], None)


def test_schedule_with_edited_step_count_ignores_record():
    assert StepSchedule.from_record(200, ((1, 50), (48, 48))).compute_progress(100) == 0.5
