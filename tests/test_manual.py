"""The manual's commands and programs, extracted from its pages and run on small models.

The programs in plans.md, extending.md and tasks.md are run by tests/passes and tests/evaluation.
"""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import slimc
from slimc.cli import COMMANDS, cli
from slimc.ir.ops import OPS, elementwise
from slimc.passes.plan_file import resolve_passes
from slimc.targets.latency.providers import open_latency_provider
from slimc.targets.spec import resolve_target
from tests.helpers import synthetic_datasets
from tests.helpers.classifiers import CLASS_COLORS, TRAIN, VAL, create_conv_block, create_head, train_model
from tests.helpers.compile import CALIBRATE, HALVE, compile_model, read_report, run_command, run_onnx_model

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
SYNTHETIC_MODEL_OPTIONS = "--mean 0 --std 1 --arch tests.helpers.synthetic_datasets"
SMALL_DATA_SETS = ("cells", "streets", "plates")  # 12 validation images, too few to verify a limit
COMMAND_SUBSTITUTIONS = {
    r"^torchrun .*-m ": "",  # tests/distributed covers torchrun
    r" --board \S+( --threads \d+)?": "",  # tests/targets covers boards
    r"--arch timm:\S+": "--arch net.py:build",
    r"(?<!dynamic.onnx) --input-shape \S+": "",
    r"model.pt": "model.pt --input-shape 1,3,16,16",
    r"best.pt": f"detector.pt {SYNTHETIC_MODEL_OPTIONS}:Detector",
    r"w.pt --arch \S+(?= --data streets)": f"segmenter.pt {SYNTHETIC_MODEL_OPTIONS}:Segmenter",
    r"w.pt --arch \S+(?= --data plates)(.*--classes) \S+": rf"ocrmodel.pt {SYNTHETIC_MODEL_OPTIONS}:OcrModel\1 RG",
    r"^slimc compile .*": r"\g<0> --time 0.5s",
    r"^slimc bench .*": r"\g<0> --max-seconds 0",
    r"^slimc calibrate .*": r"\g<0> --seconds 0",
}


def find_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_commands(page, start):
    text = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    return [line for raw in text.splitlines() if re.match(start, line := raw.partition(" #")[0].strip())]


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, project, classifier):
    """A directory with every file that the examples refer to."""
    directory = tmp_path_factory.mktemp("manual")
    for name in ("images", "flowers", "photos"):
        (directory / name).symlink_to(project / "images")
    (directory / "net.py").write_text("from tests.helpers.classifiers import Classifier as build\n")
    torch.save(
        train_model(torch.nn.Sequential(create_conv_block(3, 16, stride=2), create_head(16, len(CLASS_COLORS)))),
        directory / "model.pt",
    )
    torch.save(classifier.state_dict(), directory / "w.pt")
    safetensors.torch.save_file(classifier.state_dict(), directory / "w.safetensors")
    for model, write, name in (
        (synthetic_datasets.Detector, synthetic_datasets.write_yolo, "cells"),
        (synthetic_datasets.Segmenter, synthetic_datasets.write_masks, "streets"),
        (synthetic_datasets.OcrModel, synthetic_datasets.write_texts, "plates"),
    ):
        torch.save(model().state_dict(), directory / f"{model.__name__.lower()}.pt")
        write(directory / name)
    result = compile_model(classifier, project / "images", [HALVE, CALIBRATE], preprocessing={"crop_fraction": 0.875})
    result.save(directory / "out")
    others = "detector", "classifier", "released/detector", "main/model", "models/model", "base/models/model"
    for name in ("model.onnx", "main.onnx", *(f"{other}.int8.onnx" for other in others)):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(result.int8_onnx)
    dynamic = onnx.load_from_string(result.int8_onnx)
    for index, dimension in enumerate(dynamic.graph.input[0].type.tensor_type.shape.dim[2:]):
        dimension.dim_param = f"side_{index}"
    onnx.save(dynamic, directory / "dynamic.onnx")
    for page, name in (("ci.md", "suite.toml"), ("extending.md", "camera.toml")):
        (directory / name).write_text(find_code_blocks(page, "toml")[0])
    return directory


@pytest.fixture(autouse=True)
def working_directory(example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "examples", symlinks=True))


def parse_command(line):
    name, *arguments = shlex.split(line.partition(" > ")[0].partition("slimc ")[2])
    return name, cli.get_command(click.Context(cli), name).make_context(name, arguments).params


def get_expected_status(options):
    """Every example must meet its limits. It is verified only with enough data, and a target that can be timed."""
    has_enough_data = options["data"] is not None and not str(options["data"]).startswith(SMALL_DATA_SETS)
    with open_latency_provider(resolve_target(options["target"], options["threads"])) as provider:
        return "met" if has_enough_data and provider.source == "measured" else "unverified"


def run_example_command(line):
    parse_command(line)  # the unmodified command must parse
    for pattern, replacement in COMMAND_SUBSTITUTIONS.items():
        line = re.sub(pattern, replacement, line, count=1)
    (name, options), (line, _, redirect) = parse_command(line), line.partition(" > ")
    command_result = run_command(*shlex.split(line)[1:])
    assert command_result.status == 0 and command_result.out, (line, command_result)
    if redirect:
        Path(redirect).write_text(command_result.out)
    if name == "compile":
        report = read_report(options["output"])
        assert report["status"] == get_expected_status(options), (
            line,
            report["obstacles"],
            report["unverified_reasons"],
        )
        assert options["data"] is None or report["accuracy"]["original"] is not None, line
        assert options["task"] in (None, report["task"]), line


@pytest.mark.parametrize("page", [page for page in PAGES if find_commands(page, "slimc |torchrun ")])
def test_documented_commands_have_expected_status(page):
    for line in find_commands(page, "slimc |torchrun "):
        run_example_command(line)


def test_every_option_is_documented():
    for name in COMMANDS:
        options = cli.get_command(click.Context(cli), name).params
        spellings = [max(option.opts, key=len) for option in options if isinstance(option, click.Option)]
        assert [spelling for spelling in spellings if not re.search(rf"{spelling}\b", str(PAGES))] == []


def test_documented_benchmarks_and_links_exist():
    modules = re.findall(r"python -m (benchmarks[\w.]+)", " ".join(PAGES.values()))
    assert [module for module in modules if importlib.util.find_spec(module) is None] == []
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = ROOT / ("" if page == "README.md" else "docs") / (path or page)
            assert target.exists(), (page, path)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)


def run_programs(page, classifier):
    """Run the page's Python blocks and return their globals. Bare `slimc.Plan` expressions are collected in `plans`."""
    train_loader, val_loader = (DataLoader(TensorDataset(*part), 16) for part in (TRAIN, VAL))
    names = {"slimc": slimc, "model": classifier, "train_loader": train_loader, "val_loader": val_loader}
    names |= {"dataset": train_loader.dataset, "images": TRAIN[0], "labels": TRAIN[1], "plans": []}
    names |= {"image": TRAIN[0][:1], "depth": TRAIN[0][:1, :1]}
    for program in find_code_blocks(page, "python"):
        program = re.sub(r"(?ms)^slimc.Plan\(.*?\)$", r"plans.append(\g<0>)", program)
        exec(program.replace("plan = slimc.Plan(", "plan = slimc.Plan(time=0.5, "), names)
    return names


@pytest.mark.parametrize("page", ["README.md", "api.md"])
def test_documented_program_compiles_and_saves(page, classifier):
    shutil.rmtree("out")
    names = run_programs(page, classifier)
    report = read_report(Path("out"))
    assert report["status"] == get_expected_status(vars(names["plan"])), report["obstacles"]
    assert report["accuracy"]["compiled"] > 90
    assert torch.equal(slimc.load("out")(VAL[0]), names["result"].model(VAL[0]))
    for plan in names["plans"]:
        assert len(resolve_passes(plan.passes)) > 1


def test_data_page_plans_are_valid(classifier):
    assert run_programs("data.md", classifier)["plans"][-1].example_inputs is not None


def test_documented_architecture_function_accepts_class_count():
    names = {"torchvision": importlib.import_module("torchvision")}
    exec(*find_code_blocks("models.md", "python"), names)
    with torch.device("meta"), pytest.warns(FutureWarning):
        assert names["build"](7).fc.out_features == 7


def test_documented_operator_is_registered():
    exec(*find_code_blocks("operators.md", "python"), names := dict(vars(elementwise)))
    assert OPS.pop(names["softsign"]).pointwise
    assert names["softsign"](torch.tensor(3.0)) == 0.75


@pytest.mark.parametrize("colour", ["green", "red"])
def test_deployment_example_classifies_image_without_torch(colour):
    Image.new("RGB", (40, 30), CLASS_COLORS[colour]).save("photo.jpg")
    program = "".join(find_code_blocks("preprocessing.md", "python")[-2:]) + "import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == [colour, "False"]


def test_digits_example_has_expected_status():
    exec((ROOT / "examples/digits.py").read_text(), names := {"__name__": "digits"})
    status, report = names["main"]("0.5s", "digits"), read_report(Path("digits"))
    assert (status, report["status"]) == (0, "met"), report["obstacles"]
    assert report["accuracy"]["original"] > 95
    assert run_onnx_model("digits/model.int8.onnx", torch.zeros(1, 1, 16, 16))["output"].shape == (1, 10)
