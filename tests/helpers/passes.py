"""Helpers that run passes through `slimc.compile` and stop before export."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from slimc.frontend.capture import capture_model
from slimc.ir.groups import find_groups
from slimc.passes import Pass
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, compile_model

DATA = TRAIN, VAL
STEPS_PER_EPOCH = 3  # steps
# Channel groups of the `classifier` fixture: on the shortcut, and inside the block.
STEM_GROUP, INNER_GROUP = ("stem.0", "block.body.0.0")


class PlanStopped(Exception):
    pass


@dataclass(frozen=True)
class Stop(Pass):
    name: ClassVar[str] = "stop"

    def run(self, graph, context):
        raise PlanStopped(graph, context)


def run_passes(model, *passes, data=DATA, **options):
    """Return (graph, context) after `passes`. The time limit is high, so `steps` and `epochs` end training."""
    with pytest.raises(PlanStopped) as stopped:
        compile_model(model, data, [*passes, Stop(), CALIBRATE], time="10h", **options)
    return stopped.value.args


def capture_image_model(model, side=16):
    return capture_model(model.eval(), [(1, 3, side, side)])


def make_prune_entry(**options):
    return {"name": "prune-channels"} | options


def make_distill_entry(**options):
    return {"name": "distill"} | options


def get_group_widths(graph):
    return {group.name: group.channels for group in find_groups(graph).prunable_groups}


def get_pass_names(history):
    return [step["name"] for step in history]


def has_note(context, text):
    return any(text in note for note in context.notes)
