"""slimc's arm64 estimates beside published onnxruntime timings. docs/targets.md lists the sources.

    python -m benchmarks.arm_estimates DIRECTORY

The int8 models are built in DIRECTORY. The YOLO rows need the files of `yolo export model=NAME.yaml format=onnx` there.
"""

from pathlib import Path

import click
import numpy as np
import torchvision
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from benchmarks.onnx_files import INPUT_NAME, export_onnx
from slimc.targets.latency.providers import EstimatedLatencyProvider
from slimc.targets.spec import resolve_target

# Target, threads, file and published ms. Where a source gives no thread count, onnxruntime's default is assumed.
PUBLISHED = (
    ("raspberry-pi-3", 2, "resnet50.int8.onnx", 604),
    ("raspberry-pi-4", 4, "yolov8n.onnx", 560),
    ("raspberry-pi-5", 4, "yolov8n.onnx", 199),
    ("raspberry-pi-5", 4, "yolo11n.onnx", 191),
    ("raspberry-pi-5", 4, "yolo11s.onnx", 450),
    ("raspberry-pi-5", 4, "inception_v3.int8.onnx", 113),
    ("cobalt-100", 4, "squeezenet1_1.int8.onnx", 1.86),
)
INT8_SIZES = {"resnet50": 224, "inception_v3": 299, "squeezenet1_1": 224}


class SingleImageReader(CalibrationDataReader):
    def __init__(self, size: int) -> None:
        self._remaining = [{INPUT_NAME: np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32)}]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self._remaining.pop() if self._remaining else None


def build_int8(directory: Path, name: str, size: int) -> None:
    """Quantize with onnxruntime's quantizer, as the published models were. Weights do not affect an estimate."""
    float_file, int8_file = directory / f"{name}.onnx", directory / f"{name}.int8.onnx"
    if not int8_file.exists():
        export_onnx(torchvision.models.get_model(name), size, float_file)
        quantize_static(
            float_file, int8_file, SingleImageReader(size), per_channel=True, activation_type=QuantType.QInt8
        )


@click.command()
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(directory: Path) -> None:
    for name, size in INT8_SIZES.items():
        build_int8(directory, name, size)
    print("| Target | Threads | Model | Published ms | Estimated ms | Range | Error |\n|---|---|---|---|---|---|---|")
    for target, threads, file, published in PUBLISHED:
        cells = "file missing | |"
        if (directory / file).exists():
            (estimate,) = EstimatedLatencyProvider(resolve_target(target, threads)).get_latencies(
                [(directory / file).read_bytes()], 0
            )
            interval = f"{estimate.low_ms:.4g} to {estimate.high_ms:.4g}"
            cells = f"{estimate.ms:.4g} | {interval} | {estimate.ms / published - 1:+.0%}"
        print(f"| `{target}` | {threads} | {file} | {published} | {cells} |")


if __name__ == "__main__":
    main()
