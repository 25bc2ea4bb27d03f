"""report.html, as parsed by Chromium."""

import copy
import io
import os
import shutil
import subprocess
from collections import OrderedDict, defaultdict
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

from slimc.evaluation.evaluator import create_torch_runner
from slimc.report.changed_predictions import find_changed_predictions, render_thumbnails
from slimc.report.charts import LEFT, RIGHT, create_x_axis
from slimc.report.html_report import render_html
from tests.helpers.classifiers import TRAIN, VAL
from tests.helpers.compile import CALIBRATE, HALVE, compile_model
from tests.helpers.passes import run_passes
from tests.helpers.synthetic_datasets import UNIT, Detector, Segmenter, generate_scene, write_masks, write_yolo

LAYER = "<b>stem</b><script>name=1</script>"
CLASSES = [f'"><i onclick="name={index}">&amp;é</i>' for index in range(4)]


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.texts = defaultdict(list), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements[tag].append(dict(attributes))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def result(classifier):
    model = nn.Sequential(OrderedDict({LAYER: classifier.stem, "block": classifier.block, "head": classifier.head}))
    passes = [HALVE | {"ratio": 0.97, "refit": False}, {"name": "distill", "steps": 4}, CALIBRATE]
    return compile_model(model, (TRAIN, VAL), passes, class_names=CLASSES, latency_ms=1000)


@pytest.fixture(scope="module")
def page(result, tmp_path_factory):
    return load_page(result, "report.html", tmp_path_factory)


def load_page(result, filename, tmp_path_factory):
    if not (browser := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    directory = result.save(tmp_path_factory.mktemp("page"))
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path_factory.mktemp('profile')}"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    url = (directory / filename).as_uri()
    return Document(subprocess.check_output([browser, *flags, "--dump-dom", url], encoding="utf-8", timeout=120))


def test_html_escapes_markup_in_names(page):
    assert not {"b", "i", "script"} & set(page.elements)
    assert page.texts.count(f"{LAYER}.0") == 2  # in the width table and the latency table
    assert any(f"The class that lost most is {name}," in text for name in CLASSES for text in page.texts)


def test_html_has_no_external_resources(page):
    all_attributes = [attributes for tag_elements in page.elements.values() for attributes in tag_elements]
    assert not [a for a in all_attributes if "src" in a or "href" in a]


def test_html_shows_status_and_charts(page, result):
    assert {"Limits missed", *result.report["obstacles"], f"{result.report['parameters']['compiled']:,}"} <= {
        *page.texts
    }
    assert [svg["id"] for svg in page.elements["svg"] if "id" in svg] == ["curve", "training-distill", "scales"]
    assert not [text for text in page.texts if text.endswith("Loss") and text != "Loss"]  # no class names in legends


def test_changed_predictions_page_shows_images_and_escapes_markup(result, tmp_path_factory):
    page, changed = (
        load_page(result, "changed_predictions.html", tmp_path_factory),
        result.report["accuracy"]["changed"],
    )
    assert set(CLASSES) & set(page.texts) and "i" not in page.elements
    assert {image["src"][:16] for image in page.elements["img"]} == {"data:image/jpeg;"}
    assert len(page.elements["img"]) == len(changed["examples"]) == min(12, changed["count"]) > 0
    assert all(example["label"] == example["original"] != example["compiled"] for example in changed["examples"])


def test_chart_positions_result_relative_to_limits(page):
    (point,) = (circle for circle in page.elements["circle"] if circle.get("class") == "compiled")
    limit, budget = (line for line in page.elements["line"] if line["class"] == "limit")
    assert float(point["cx"]) < float(budget["x1"])
    assert float(point["cy"]) > float(limit["y1"])


def test_html_without_layer_times_renders(result):
    report = copy.deepcopy(result.report)
    report["latency"]["layers"] = []
    assert Document(render_html(report)).texts.count(f"{LAYER}.0") == 1


@pytest.mark.parametrize("logarithmic", [False, True])
@pytest.mark.parametrize("values", [[1], [100, 100], [0.013, 0.4], [93.8, 91.8], [1e-6, 3000]])
def test_axis_range_contains_values(values, logarithmic):
    axis = create_x_axis("", values, logarithmic=logarithmic)
    assert all(LEFT <= axis(value) <= RIGHT for value in values)
    assert 2 <= len(axis.ticks) <= 12


@pytest.mark.parametrize(("model", "write"), [(Detector, write_yolo), (Segmenter, write_masks)])
def test_thumbnails_show_original_and_compiled_annotations(model, write, tmp_path):
    graph, context = run_passes(model(), data=write(tmp_path), preprocessing=UNIT)
    degraded = graph.copy()
    degraded.module.get_submodule("scores").bias.data[-2:] = -99
    score = context.evaluator.evaluate_model(create_torch_runner(degraded, context.trainer.device_config))
    changed = find_changed_predictions(score, context.evaluator, context.data)
    sample, jpeg = render_thumbnails(
        changed, context.evaluator, context.data, score, graph.signature.input_shapes[0]
    ).popitem()
    pixels = np.asarray(Image.open(io.BytesIO(jpeg))).astype(int)
    side = len(pixels)
    rows, columns = np.nonzero(np.abs(pixels[:, :side] - pixels[:, -side:]).max(2) > 70)
    differing = np.zeros((4, 4), bool)
    differing[rows * 4 // side, columns * 4 // side] = True
    objects = generate_scene(int(Path(context.data.files[16 + sample]).stem))[1][::8, ::8] > 0
    assert differing[objects].all() and not differing.all()
