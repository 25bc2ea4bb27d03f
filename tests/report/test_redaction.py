"""Shared files hold no pixels, and no directory names above the inputs."""

import pytest

from slimc.report.redaction import redact_paths
from tests.helpers.classifiers import write_image_directory
from tests.helpers.compile import run_command


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("From /srv/Acme, Inc/images/train and /srv/Acme, Inc/images.", "From images/train and images."),
        ("Read /srv/Acme, Inc/other/a.csv (3 rows)", "Read a.csv (3 rows)"),
        ("Read /srv/Acme, Inc/images2/a.csv", "Read a.csv"),
        ("Looked in /srv/Acme, Inc", "Looked in .."),
        ("Loaded clients/acme/net.pt", "Loaded net.pt"),
        ("Skipped /home/Jo Smith/a.jpg, C:\\Users\\jo\\b.jpg and ../x/c.jpg", "Skipped a.jpg, b.jpg and c.jpg"),
        ("Lost ssh://pi@host/home/jo/python: timeout", "Lost ssh://pi@host: timeout"),
        (
            "(x / 255 - mean) / std, 1/255, train/ and val/a/b.png",
            "(x / 255 - mean) / std, 1/255, train/ and val/a/b.png",
        ),
    ],
)
def test_redact_paths_removes_directories_above_inputs(text, expected):
    report = {"notes": [text], "class_names": [text]}
    redacted = redact_paths(report, ["/srv/Acme, Inc/images", "clients/acme/net.pt"])
    assert redacted == {"notes": [expected], "class_names": [text]}


def test_shared_files_hold_no_pixels_or_private_directories(weights, tmp_path):
    images = write_image_directory(tmp_path / "private client" / "images")
    (images / "train" / "red" / "broken.png").write_text("not an image")
    plan = images.with_name("plan.toml")
    plan.write_text(
        'passes = [{name = "prune-channels", ratio = 0.97, refit = false}, {name = "calibrate", forms = {}}]'
    )
    run_command("compile", *weights, "--data", images, "--plan", plan, "--time", "10s", "-o", tmp_path / "out")
    contents = {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert b"broken.png" in contents["report.json"]
    for private in ("private client", tmp_path.name, weights[0].parent.name, __file__.partition("/tests/")[0]):
        assert [name for name, content in contents.items() if private.encode() in content] == []
    assert [name for name, content in contents.items() if b"data:image" in content] == ["changed_predictions.html"]
