from slimc.targets.calibration import serialize_with_checksum
from slimc.targets.spec import resolve_target


def test_calibrate_replaces_own_file_until_edited(calibrated, run_cli, tmp_path):
    (path := tmp_path / "rack.toml").write_bytes(serialize_with_checksum(calibrated))
    assert run_cli("calibrate", "--seconds", 0, "-o", path)[0] == 0
    path.write_text(edited := path.read_text().replace("width_multiple = 16", "width_multiple = 8"))
    assert (run_cli("calibrate", "--seconds", 0, "-o", path)[0], path.read_text()) == (2, edited)
    assert (resolve_target(path).name, resolve_target(path).width_multiple) == ("rack", 8)
