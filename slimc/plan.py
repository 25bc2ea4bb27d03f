"""`Plan`: the validated options of a compile."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slimc.errors import InputError

if TYPE_CHECKING:
    from slimc.data import Preprocessing
    from slimc.passes.plan_file import PassList
    from slimc.targets.spec import Target

_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in (
        (1, ("", "s", "sec", "secs", "second", "seconds")),
        (60, ("m", "min", "mins", "minute", "minutes")),
        (3600, ("h", "hr", "hrs", "hour", "hours")),
    )
    for spelling in spellings
}
MAX_LATENCY_BUDGETS = 16
_DURATION_PART = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*")
_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e\d\d?)?|\.\d+)\s*([a-z]*)\s*")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTE_UNITS = (
    _COUNT_UNITS
    | {f"{prefix}b": count for prefix, count in _COUNT_UNITS.items()}
    | {"kib": 2**10, "mib": 2**20, "gib": 2**30}
)


def _parse_quantity(option: str, value: object, units: dict[str, int], example: str) -> int | None:
    """Parse `value`, such as "2MB", with the multipliers in `units`. `option` and `example` go in the error message."""
    if value is None:
        return None
    parts = _QUANTITY.fullmatch(str(value).lower())
    if parts is None or not 1 <= (count := float(parts[1]) * units.get(parts[2], 0)) < math.inf:
        raise InputError(f"{option} is {value!r}. Give a positive amount, such as {example}.")
    return round(count)


def _parse_latency_budgets(value: Any) -> tuple[float, ...]:
    budgets = list(value) if isinstance(value, Sequence) else [value]
    is_valid = all(isinstance(ms, Real) and not isinstance(ms, bool) and 0 < float(ms) < math.inf for ms in budgets)
    if not (is_valid and 0 < len(budgets) <= MAX_LATENCY_BUDGETS):
        raise InputError(
            f"--latency-ms is {value!r}. Give a positive number of milliseconds, or up to {MAX_LATENCY_BUDGETS}."
        )
    return tuple(dict.fromkeys(map(float, budgets)))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Each field is the `slimc compile` option of the same name; docs/api.md describes them."""

    data: Any = None
    example_inputs: Any = None
    preprocessing: Preprocessing | dict[str, Any] | None = None
    trust_preprocessing: bool = False
    class_names: Sequence[str] | None = None
    task: str | None = None
    loss: Callable[[Any, Any], Any] | None = None
    metric: Callable[[Any, Any], Any] | None = None

    arch: str | None = None
    weights_key: str | None = None
    trust_code: bool = False
    teacher: Any = None
    teacher_arch: str | None = None

    target: str | Path | Target = "host"
    threads: int | None = None
    board: str | None = None

    latency_ms: float | Sequence[float] | None = None
    percentile: float = 50
    max_size: str | int | None = None
    max_parameters: str | int | None = None
    max_drop: float = 2.0
    max_class_drop: float | None = None
    min_agreement: float | None = None
    prune: float | None = None
    time: str | float | timedelta = "10m"
    passes: PassList = "auto"
    keep_resolution: bool = False

    dynamic_batch: bool = False
    uint8_input: bool = False

    strict: bool = False
    device: str | None = None
    seed: int = 0
    progress: bool = True
    on_interrupt: Callable[[str], bool] | None = None

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("percentile", lambda point: 50 <= point < 100, "at least 50 and below 100, such as 99"),
            ("max_drop", lambda points: 0 <= points <= 100, "points from 0 to 100, such as 2"),
            ("max_class_drop", lambda points: 0 <= points <= 100, "points from 0 to 100, such as 10"),
            ("min_agreement", lambda value: 0 <= value <= 100, "a percentage such as 96, or a fraction such as 0.96"),
            ("prune", lambda value: 0 <= value < 1, "a fraction from 0 up to but not including 1, such as 0.5"),
            (
                "seed",
                lambda seed: 0 <= seed < 2**32 and seed % 1 == 0,
                "an integer from 0 to 4294967295",
            ),
        ):
            value = getattr(self, name)
            if value is None and getattr(Plan, name) is None:
                continue
            if isinstance(value, bool) or not (isinstance(value, Real) and is_valid(value)):
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give {expected}.")
            object.__setattr__(self, name, int(float(value)) if name == "seed" else float(value))
        if self.latency_ms is not None:
            budgets = _parse_latency_budgets(self.latency_ms)
            object.__setattr__(self, "latency_ms", budgets if len(budgets) > 1 else budgets[0])
        if self.teacher_arch is not None and not isinstance(self.teacher, str | Path):
            raise InputError("--teacher-arch describes a weights file. Give that file as --teacher.")
        if self.teacher is not None and self.data is None:
            raise InputError("--teacher needs images for distillation. Give --data, with or without labels.")
        self.parse_size_budgets()
        for name in ("loss", "metric"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise InputError(f"{name} is {getattr(self, name)!r}. Give a function of the outputs and the target.")
        if not (self.on_interrupt is None or callable(self.on_interrupt)):
            raise InputError(f"on_interrupt is {self.on_interrupt!r}. Give a function from a description to a bool.")
        if isinstance(self.class_names, str) and self.task != "ctc":
            raise InputError("class_names is one string. Give a list with a name for each of the model's outputs.")
        if self.class_names is not None:
            object.__setattr__(self, "class_names", [str(name) for name in self.class_names])
        if not 0 < self.seconds < math.inf:
            raise InputError(f"--time is {self.time!r}. Give a positive duration, such as 90s, 10m or 1h30m.")

    @property
    def latency_budgets(self) -> tuple[float, ...]:
        """Each budget in `latency_ms`. The first applies to the main file."""
        return () if self.latency_ms is None else _parse_latency_budgets(self.latency_ms)

    def parse_size_budgets(self) -> tuple[int | None, int | None]:
        """Return `max_size` in bytes and `max_parameters` as a count, each None if unset."""
        return (
            _parse_quantity("--max-size", self.max_size, _BYTE_UNITS, "500kB or 2MB"),
            _parse_quantity("--max-parameters", self.max_parameters, _COUNT_UNITS, "250000 or 1.5M"),
        )

    @property
    def seconds(self) -> float:
        """The time limit in seconds, or NaN if `time` cannot be parsed."""
        if isinstance(self.time, timedelta):
            return self.time.total_seconds()
        text = str(self.time).lower()
        parts = _DURATION_PART.findall(text)
        if _DURATION_PART.sub("", text) or (len(parts) > 1 and not all(unit for _, unit in parts)):  # as in 1h30
            return math.nan
        return sum(float(number) * _SECONDS_PER_UNIT.get(unit, math.nan) for number, unit in parts)

    def compute_disagreement_limit(self, disagreement_per_point: float) -> float:
        """Return the maximum disagreement with the original, in points, for data without labels.

        Without `min_agreement`, it is `max_drop` times `disagreement_per_point`.
        """
        if self.min_agreement is None:
            return min(100.0, disagreement_per_point * self.max_drop)
        return round(100 - self.min_agreement * (100 if self.min_agreement <= 1 else 1), 9)
