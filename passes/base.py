"""The pass contract."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar

from slimc.errors import InputError, PassOrderError
from slimc.ir.graph import Graph
from slimc.passes.context import PassContext

PASSES: dict[str, type[Pass]] = {}


class GraphProperty(Enum):
    """What a pass can establish, require or refuse. The value is its wording in an error message."""

    PRUNED = "channels are pruned"
    QUANTIZED = "the model is quantized"
    SPARSE = "weights are zeroed"


@dataclass(frozen=True)
class Pass:
    """One transform. Its fields are its options in a plan; a subclass with a `name` can be listed in one."""

    name: ClassVar[str]
    needs: ClassVar[dict[GraphProperty, str]] = {}  # each with the pass that establishes it
    # Each property that must not hold, with the reason.
    refuses: ClassVar[dict[GraphProperty, str]] = {GraphProperty.QUANTIZED: "the scales would no longer fit"}
    gives: ClassVar[tuple[GraphProperty, ...]] = ()
    time_share: ClassVar[float] = (
        0.0  # its weight when the time limit is divided; 0 for a pass that is not time-limited
    )

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        # A class that is defined again, as in a notebook, replaces its earlier definition.
        registered = PASSES.get(cls.name, cls)
        if (registered.__module__, registered.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InputError(
                f"The pass name '{cls.name}' belongs to {registered.__module__}.{registered.__qualname__}. "
                f"Give {cls.__qualname__} another name."
            )
        PASSES[cls.name] = cls

    def run(self, graph: Graph, context: PassContext) -> Graph:
        """Return a new graph, or `graph` itself if there is nothing to do. Never mutate `graph`."""
        raise TypeError(f"{type(self).__name__} must define run(graph, context)")

    def check(self, context: PassContext) -> None:
        """Raise `InputError` if the pass cannot work with this data or plan. Called before any pass runs."""

    def get_time_weight(self, context: PassContext) -> float:
        """Return `time_share`. Override it if the weight depends on the options or constraints."""
        return self.time_share

    def as_dict(self) -> dict[str, Any]:
        values = ((field.name, getattr(self, field.name)) for field in fields(self))
        options = {key: value.as_dict() if isinstance(value, Pass) else value for key, value in values}
        return {"name": self.name} | {key: value for key, value in options.items() if value is not None}

    def require(self, holds: bool, requirement: str) -> None:
        if not holds:
            raise InputError(f"In pass {self.name}, {requirement}.")


def has_property(condition: GraphProperty, graph: Graph) -> bool:
    return any(condition in PASSES[step["name"]].gives for step in graph.history)


def check_order(passes: Sequence[Pass]) -> None:
    """Raise `PassOrderError` if a pass's preconditions would not hold, or if no pass quantizes."""
    providers: dict[GraphProperty, str] = {}
    for step in passes:
        for condition, reason in step.refuses.items():
            if condition in providers:
                raise PassOrderError(
                    f"{step.name} cannot come after {providers[condition]}: once {condition.value}, {reason}. "
                    "Move it earlier."
                )
        for condition, provider in step.needs.items():
            if condition not in providers:
                raise PassOrderError(f"{step.name} only works once {condition.value}. Put {provider} before it.")
        providers |= dict.fromkeys(step.gives, step.name)
    if GraphProperty.QUANTIZED not in providers:
        raise PassOrderError("The plan never quantizes, so there would be no int8 file. End it with calibrate and qat.")
