"""Programs from `torch.export.save`."""

import io
import json
import pickle
import zipfile

import pytest
import torch
from torch import nn

from slimc.errors import InputError
from slimc.frontend.loading import load_model
from tests.helpers.model_files import TouchOnUnpickle, assert_same_outputs, build_sequential_net

GRAPH = "models/model.json"


def export_archive_members(model, *inputs, dynamic=True):
    batch = torch.export.Dim.DYNAMIC
    program = torch.export.export(model, inputs, dynamic_shapes=[{0: batch}] * len(inputs) if dynamic else None)
    torch.export.save(program, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_archive(members, directory):
    with zipfile.ZipFile(directory / "model.pt", "w") as archive:
        for name, content in members.items():
            archive.writestr(f"archive/{name}", content)
    return directory / "model.pt"


@pytest.fixture(scope="module")
def model():
    return build_sequential_net()


@pytest.fixture(scope="module")
def members(model):
    return export_archive_members(model, torch.randn(2, 3, 32, 32))


def test_exported_program_loads_with_input_shape(tmp_path, model, members):
    loaded = load_model(write_archive(members, tmp_path))
    assert loaded.input_shapes == ((1, 3, 32, 32),)
    assert_same_outputs(loaded.module.eval(), model, (5, 3, 32, 32))


def test_exported_program_from_gpu_loads_on_cpu(tmp_path, model, members):
    on_gpu = {
        name: content.replace(b'"cpu", "index": null', b'"cuda", "index": 0') if name.endswith(".json") else content
        for name, content in members.items()
    }
    assert on_gpu != members
    assert_same_outputs(load_model(write_archive(on_gpu, tmp_path)).module, model)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(5, 2, 1)
        self.offset = torch.ones(1, dtype=torch.float16)

    def forward(self, image, depth):
        mixed = self.mix(torch.cat([image, depth.to(image.dtype)], 1)) + self.offset
        return {"out": mixed, "aux": [mixed.view(image.shape[0] * 2, -1)]}


def test_exported_program_in_float16_with_two_inputs_loads_as_float32(tmp_path):
    model, inputs = TwoInputs().half(), (torch.randn(2, 3, 4, 4), torch.randn(2, 2, 4, 4))
    loaded = load_model(write_archive(export_archive_members(model, *(x.half() for x in inputs)), tmp_path))
    assert loaded.input_shapes == ((1, 3, 4, 4), (1, 2, 4, 4))
    torch.testing.assert_close(loaded.module(*inputs), model.float()(*inputs))


def test_exported_program_in_training_mode_is_rejected(tmp_path):
    path = write_archive(
        export_archive_members(build_sequential_net().train(), torch.randn(2, 3, 8, 8), dynamic=False), tmp_path
    )
    with pytest.raises(InputError, match=r"training mode.*model\.eval\(\)"):
        load_model(path)


def test_pickled_examples_guards_and_extra_members_are_not_run(tmp_path, model, members):
    torch.save((TouchOnUnpickle(tmp_path / "ran"),), payload := io.BytesIO())
    graph = json.loads(members[GRAPH]) | {"guards_code": [f"open({str(tmp_path / 'ran')!r}, 'w')"]}
    extras = dict.fromkeys(["data/sample_inputs/model.pt", "data/weights/model.pt"], payload.getvalue())
    assert_same_outputs(
        load_model(write_archive(members | extras | {GRAPH: json.dumps(graph)}, tmp_path)).module, model
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("use_pickle", [False, True])
def test_exported_program_with_pickled_constants_requires_trust_code(tmp_path, members, use_pickle):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": use_pickle, "tensor_meta": None}
    constants = {
        "data/constants/model_constants_config.json": json.dumps({"config": {"extra": entry}}),
        "data/constants/opaque_obj_0": pickle.dumps(TouchOnUnpickle(tmp_path / "ran")),
    }
    with pytest.raises(InputError, match=r"pickled object.*--trust-code"):
        load_model(write_archive(members | constants, tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('"expr_str": "', '"expr_str": "CODE and '),
        ('"expr_str": "', '"expr_str": "Max(\\"CODE\\", 1) + '),
        ("torch.ops.aten.relu.default", "torch.os.system"),
        ("torch.ops.aten.relu.default", "torch.ops.aten.from_file.default"),
        ('"forward_arg_names": ["input"]', '"forward_arg_names": ["input=CODE"]'),
        ('"0.weight"', '"0\\") and CODE and (\\".weight"'),
        ("builtins.dict", "collections.defaultdict"),
    ],
)
def test_exported_program_with_code_in_graph_requires_trust_code(tmp_path, members, before, after):
    graph = members[GRAPH].decode()
    assert before in graph
    graph = graph.replace(before, after.replace("CODE", f"open('{tmp_path / 'ran'}', 'w')"))
    with pytest.raises(InputError, match="--trust-code"):
        load_model(write_archive(members | {GRAPH: graph}, tmp_path))
    assert not (tmp_path / "ran").exists()


def test_exported_program_failing_validation_loads_with_trust_code(tmp_path, model, members):
    renamed = {
        name: content.replace(b'"6.', b'"6%.') if name.endswith("json") else content
        for name, content in members.items()
    }
    path = write_archive(renamed, tmp_path)
    with pytest.raises(InputError, match="--trust-code"):
        load_model(path)
    assert_same_outputs(load_model(path, trust_code=True).module, model)


def test_exported_program_with_corrupt_graph_is_rejected(tmp_path, members):
    with pytest.raises(InputError, match="Cannot load the exported program"):
        load_model(write_archive(members | {GRAPH: members[GRAPH][:100]}, tmp_path))
