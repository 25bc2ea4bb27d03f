"""Box, mask and text labels, from files and from Python objects."""

import shutil
import struct
import zlib
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from slimc import InputError, Preprocessing
from slimc.data import LabelSpec, find_common_image_size, open_data
from slimc.data.texts import decode_texts
from tests.helpers.images import read_all_samples
from tests.helpers.synthetic_datasets import (
    NAMES,
    SPLITS,
    generate_scene,
    save_file,
    write_coco,
    write_masks,
    write_texts,
    write_voc,
    write_yolo,
)

BOXES, MASKS = LabelSpec("boxes", range(2)), LabelSpec("masks", range(3))
EXPECTED = [sorted(generate_scene(index)[2]) for index in SPLITS["val"]]


def open_annotated_data(source, label_spec=BOXES, size=(32, 32), names=NAMES, resize="stretch"):
    preprocessing = Preprocessing(mean=0, std=1, resize=resize)
    return open_data(
        source, input_shapes=[(1, 3, *size)], preprocessing=preprocessing, class_names=names, label_spec=label_spec
    )


def read_val_boxes(data):
    return [
        sorted(tuple(row[:5]) for row in rows if row[4] >= 0) for rows in read_all_samples(data.val).labels.tolist()
    ]


def edit_file(path, change):
    path.write_bytes(change(path.read_text()).encode())


@pytest.mark.parametrize(
    ("write_dataset", "relative_source"),
    [
        (write_yolo, "."),
        (write_yolo, "data.yaml"),
        (partial(write_yolo, layout="{split}/{kind}"), "."),
        (partial(write_yolo, layout="{split}"), "."),
        (write_voc, "."),
        (write_coco, "."),
        (write_coco, "annotations/instances_val2017.json"),
        (partial(write_coco, images="{split}", file="{split}/_annotations.coco.json"), "."),
        (partial(write_coco, images="images", file="{split}.json"), "."),
    ],
)
def test_box_annotations_in_any_layout_give_same_boxes(tmp_path, write_dataset, relative_source):
    data = open_annotated_data(write_dataset(tmp_path) / relative_source)
    assert (read_val_boxes(data), len(data.train), data.class_names) == (EXPECTED, 16, NAMES)
    assert find_common_image_size(tmp_path / relative_source) == (32, 32)


@pytest.mark.parametrize("write_dataset", [write_yolo, write_voc, write_coco])
def test_box_classes_map_to_model_class_names(tmp_path, write_dataset):
    data = open_annotated_data(
        write_dataset(tmp_path), LabelSpec("boxes", range(1, 3)), names=["background", "Green", "RED"]
    )
    assert read_val_boxes(data) == [[(*box[:4], 2 - box[4]) for box in image] for image in EXPECTED]


@pytest.mark.parametrize(
    ("write_dataset", "order"), [(write_yolo, NAMES), (write_coco, NAMES), (write_voc, sorted(NAMES))]
)
def test_box_classes_without_names_use_data_order_if_count_matches(tmp_path, write_dataset, order):
    assert open_annotated_data(write_dataset(tmp_path), names=None).class_names == order
    other = open_annotated_data(tmp_path, LabelSpec("boxes", range(5)), names=None)
    assert other.kind == "unlabelled"
    assert "The data has 2 classes and the model 5" in other.label_error


def test_yolo_reader_accepts_formatting_variants(tmp_path):
    labels = write_yolo(tmp_path) / "labels" / "val"
    edit_file(labels / "16.txt", lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" ", "\t"))
    edit_file(labels / "17.txt", lambda text: text + text + "0 0.5 0.5 0 0.2\n1 1.5 1.5 0.1 0.1\n")
    (labels / "18.txt").rename(labels / "18.TXT")
    (labels / "19.txt").unlink()
    save_file(labels / "20.txt", "1.0 0.25 0 0.5 0.25 0 0.5")
    (tmp_path / "labels").rename(tmp_path / "Labels")
    save_file(
        tmp_path / "data.yaml", "path: /gone\ntrain: ../images/train\nval: C:\\set\\images\\val\nnames: {0: no, 1: yes}"
    )
    data = open_annotated_data(tmp_path, names=None)
    assert read_val_boxes(data) == [*EXPECTED[:3], [], [(0, 0, 16, 16, 1)], *EXPECTED[5:]]
    assert data.class_names == ["no", "yes"]
    assert "Skipped 5 box(es)" in str(data.notes)


XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><annotation>&c;</annotation>'


@pytest.mark.parametrize(
    ("write_dataset", "file", "change", "message"),
    [
        (write_yolo, "labels/val/16.txt", lambda _: "\n0 0,5 0,5 0,1 0,1", "16.txt, line 2 .* a dot for decimals"),
        (write_yolo, "labels/val/16.txt", lambda _: "0 16 16 8 8", "in pixels"),
        (write_yolo, "labels/val/16.txt", lambda _: "2 .5 .5 .1 .1", "the class 2, but the model has 2"),
        (write_yolo, "data.yaml", lambda text: text.replace("images/val", "gone"), "gone, which does not exist"),
        (write_yolo, "data.yaml", lambda _: "names: [a", "not valid YAML"),
        (write_voc, "Annotations/16.xml", lambda _: XML_WITH_ENTITIES, "declares XML entities"),
        (write_voc, "Annotations/16.xml", lambda text: text[:-5], "16.xml is not valid XML"),
        (write_voc, "Annotations/16.xml", lambda text: text.replace("red", "rde"), "not among the model's .*: rde"),
        (write_voc, "Annotations/16.xml", lambda text: text.replace("<xmin>", "<xmin>x"), "for bndbox/xmin"),
        (write_coco, "annotations/instances_val2017.json", lambda text: text[:-5], "not a COCO file"),
        (write_coco, "annotations/instances_val2017.json", lambda t: t.replace("bbox", "box"), r"annotations\.0\.bbox"),
    ],
)
def test_invalid_annotation_file_raises_input_error(tmp_path, write_dataset, file, change, message):
    edit_file(write_dataset(tmp_path) / file, change)
    with pytest.raises(InputError, match=message):
        open_annotated_data(tmp_path)


def test_unlabelled_val_split_falls_back_to_training_holdout(tmp_path):
    shutil.rmtree(write_yolo(tmp_path) / "labels" / "val")
    data = open_annotated_data(tmp_path)
    assert (data.kind, len(data.train), len(data.val)) == ("labelled", 13, 3)


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop"])
@pytest.mark.parametrize("seed", range(3))
def test_boxes_and_masks_align_with_resized_pixels(tmp_path, resize, seed):
    rng = np.random.default_rng(seed)
    cells, size = rng.integers(2, 7, 2).tolist(), rng.integers(40, 90, 2).tolist()
    with_boxes = read_all_samples(open_annotated_data(write_voc(tmp_path / "a", cells), size=size, resize=resize).val)
    with_masks = read_all_samples(
        open_annotated_data(write_masks(tmp_path / "b", cells), MASKS, size, None, resize).val
    )
    redness = with_masks.inputs[0][:, 0]
    red, unambiguous = redness > 0.53, (redness - 0.53).abs() > 0.25  # edge pixels are ambiguous
    assert torch.equal(red[unambiguous], (with_masks.labels == 1)[unambiguous])
    assert torch.equal(with_masks.labels == -1, ((with_masks.inputs[0] * 255).round() == 114).all(1))
    rasterized = torch.zeros_like(red)
    for image, rows in enumerate(with_boxes.labels.round().long().tolist()):
        for left, top, right, bottom, kind, _ in rows:
            rasterized[image, top:bottom, left:right] |= kind == 0
    assert torch.equal(red[unambiguous], rasterized[unambiguous])


def create_palette_mask(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette([200, 10, 90, 0, 255, 0, 7, 7, 255])
    return image


@pytest.mark.parametrize(
    ("convert", "mask_pattern"),
    [
        (create_palette_mask, "{split}/Masks/{index}.PNG"),
        (lambda mask: np.stack([mask] * 3, 2), "{split}/labels/{index}_mask.png"),
        (lambda mask: mask.astype(np.uint16), "{split}/annotations/{index}.png"),
        (lambda mask: mask[::2, ::2], "{split}/masks/{index}.png"),
    ],
)
def test_masks_in_common_formats_give_class_indices(tmp_path, convert, mask_pattern):
    data = open_annotated_data(write_masks(tmp_path, convert=convert, mask_pattern=mask_pattern), MASKS, names=None)
    for samples, indices in zip((data.train, data.val), SPLITS.values(), strict=True):
        assert read_all_samples(samples).labels.tolist() == [
            generate_scene(index)[1].tolist() for index in sorted(indices, key=str)
        ]


def test_binary_mask_maps_white_to_class_one(tmp_path):
    data = open_annotated_data(
        write_masks(tmp_path, convert=lambda mask: (mask > 0) * np.uint8(255)), LabelSpec("masks", range(2))
    )
    assert read_all_samples(data.val).labels[0].tolist() == (generate_scene(16)[1] > 0).tolist()


def test_colour_masks_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="is in colour"):
        open_annotated_data(write_masks(tmp_path, convert=lambda mask: create_palette_mask(mask).convert("RGB")), MASKS)


def test_oversized_and_missing_mask_files_are_skipped(tmp_path):
    val = write_masks(tmp_path) / "val"
    content = (val / "masks" / "16.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + content[24:29]
    for file in ("images/16.png", "masks/17.png"):
        (val / file).write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    (val / "masks" / "18.png").unlink()
    data = open_annotated_data(tmp_path, MASKS, names=None)
    assert read_all_samples(data.val).labels.amax((1, 2)).tolist() == [-1] + [2] * 9
    assert str(data.notes).count("9000x9000 is over the limit") == 2


def test_text_labels_keep_leading_zeros(tmp_path):
    save_file(
        write_texts(tmp_path) / "val" / "labels.csv", "\ufeffFile;Plate;By\r\n\r\n16.PNG;007;x\r\n17.png;京A 1;y\r\n"
    )
    assert decode_texts(read_all_samples(open_annotated_data(tmp_path, LabelSpec("text")).val).labels) == [
        "007",
        "京A 1",
    ]


def test_python_labels_are_transformed_with_images():
    pixels, mask, rows = generate_scene(0, (2, 4))
    target = {"boxes": torch.tensor(rows)[:, :4], "labels": torch.tensor(rows)[:, 4]}
    loader = DataLoader([(Image.fromarray(pixels), target)] * 3, 2, collate_fn=lambda b: tuple(zip(*b, strict=True)))
    expected = sorted((left, top + 8, right, bottom + 8, kind) for left, top, right, bottom, kind in rows)
    assert read_val_boxes(open_annotated_data(loader, resize="letterbox")) == [expected]
    (label,) = read_all_samples(open_annotated_data([(pixels, mask)] * 3, MASKS, resize="letterbox").val).labels
    assert (label[8:24].tolist(), label[:8].unique().tolist()) == (mask.tolist(), [-1])
    assert decode_texts(
        read_all_samples(open_annotated_data(DataLoader([(pixels, "AB")] * 3, 2), LabelSpec("text")).val).labels
    ) == ["AB"]
