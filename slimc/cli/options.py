"""Model, target and data options shared by several commands."""

from collections.abc import Callable
from typing import Any

import click

from slimc.cli.parameter_types import NumberList
from slimc.plan import Plan


def add_model_options[Command: Callable[..., Any]](command: Command) -> Command:
    for option in reversed(
        [
            click.argument("model"),
            click.option(
                "--arch", help="For a weights file: timm:NAME, torchvision:NAME, FILE.py:CALLABLE or MODULE:CALLABLE."
            ),
            click.option("--weights-key", help="Which entry of a checkpoint holds the weights."),
            click.option("--trust-code", is_flag=True, help="Allow the model file to run code."),
            click.option(
                "--input-shape",
                "example_inputs",
                type=NumberList(int, "1,3,224,224"),
                multiple=True,
                callback=lambda _context, _option, shapes: shapes or None,
                help="Once for each input. Default: from the model, then the images, then 1,3,224,224.",
            ),
            click.option(
                "--target", default="host", show_default=True, help="A name from `slimc targets`, or a TOML file."
            ),
            click.option("--threads", type=int, help="onnxruntime's threads. Default: the target's."),
            click.option("--board", help="Measure on ssh://USER@HOST[:PORT]."),
        ]
    ):
        command = option(command)
    return command


def add_data_options[Command: Callable[..., Any]](command: Command) -> Command:
    for option in reversed(
        [
            click.option("--data", help="Images: in class directories, with a CSV, boxes or masks, or with no labels."),
            click.option(
                "--task",
                help="classification, detection, segmentation, ctc or regression. Default: from the model and labels.",
            ),
            click.option("--mean", type=NumberList(float, "0.5,0.5,0.5"), help="Input = (pixel x scale - mean) / std."),
            click.option(
                "--std",
                type=NumberList(float, "0.5,0.5,0.5"),
                help="Default for both: the model's own, then ImageNet's.",
            ),
            click.option("--pixel-scale", type=float, help="Default: 1/255."),
            click.option("--bgr", is_flag=True, help="The model takes its channels in BGR order."),
            click.option("--crop-fraction", type=float, help="How much of the image's centre the input shows."),
            click.option("--resize", help="How an image is fitted to the input: crop, stretch or letterbox."),
            click.option("--interpolation", help="The resize filter: bilinear, bicubic, opencv-linear and others."),
            click.option("--trust-preprocessing", is_flag=True, help="Do not check the inputs against the model."),
            click.option("--classes", help="Class names in output order, separated by commas; or a CTC alphabet."),
        ]
    ):
        command = option(command)
    return command


def build_plan(classes: str | None, **options: Any) -> Plan:
    preprocessing = {
        "mean": options.pop("mean"),
        "std": options.pop("std"),
        "scale": options.pop("pixel_scale"),
        "crop_fraction": options.pop("crop_fraction"),
        "resize": options.pop("resize"),
        "interpolation": options.pop("interpolation"),
        "channel_order": "bgr" if options.pop("bgr") else None,
    }
    return Plan(
        preprocessing={key: value for key, value in preprocessing.items() if value is not None},
        class_names=None if classes is None else [name.strip() for name in classes.split(",")],
        **options,
    )
