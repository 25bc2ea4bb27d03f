"""Images of red and green squares on black, and small models whose weights are initialized to detect them."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

SIDE, CELL = 32, 8
NAMES = ["red", "green"]
UNIT = {"mean": 0, "std": 1}


def generate_scene(index, cells=(4, 4)):
    """Return the pixels, a mask with 0 as background, and (left, top, right, bottom, class) rows."""
    rng = np.random.default_rng(index)
    pixels = rng.integers(0, 30, (cells[0] * CELL, cells[1] * CELL, 3), dtype=np.uint8)
    mask, boxes = np.zeros(pixels.shape[:2], np.uint8), []
    for count, cell in enumerate(rng.choice(cells[0] * cells[1], 3, replace=False).tolist()):
        top, left, class_index = CELL * (cell // cells[1]), CELL * (cell % cells[1]), (index + count) % 2
        pixels[top : top + CELL, left : left + CELL, class_index] = 255
        mask[top : top + CELL, left : left + CELL] = class_index + 1
        boxes.append((left, top, left + CELL, top + CELL, class_index))
    return pixels, mask, boxes


def save_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8")
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    return path


SPLITS = {"train": range(16), "val": range(16, 28)}


def write_yolo(root, cells=(4, 4), layout="{kind}/{split}"):
    for split, indices in SPLITS.items():
        for index in indices:
            pixels, _, boxes = generate_scene(index, cells)
            height, width, _ = pixels.shape
            rows = [
                f"{class_index} {(left + right) / 2 / width} {(top + bottom) / 2 / height} {CELL / width} "
                f"{CELL / height}\n"
                for left, top, right, bottom, class_index in boxes
            ]
            save_file(root / layout.format(kind="images", split=split) / f"{index}.png", pixels)
            save_file(root / layout.format(kind="labels", split=split) / f"{index}.txt", "".join(rows))
    split_entries = (f"{split}: {layout.format(kind='images', split=split)}\n" for split in SPLITS)
    save_file(root / "data.yaml", f"{''.join(split_entries)}names: [red, green]\n")
    return root


def write_voc(root, cells=(4, 4)):
    for split, indices in SPLITS.items():
        save_file(root / "ImageSets" / "Main" / f"{split}.txt", "".join(f"{index}\n" for index in indices))
        for index in indices:
            pixels, _, boxes = generate_scene(index, cells)
            objects = "".join(
                f"<object><name>{NAMES[class_index]}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
                f"<xmax>{right}</xmax>"
                f"<ymax>{bottom}</ymax></bndbox></object>\n"
                for left, top, right, bottom, class_index in boxes
            )
            size = f"<size><width>{pixels.shape[1]}</width><height>{len(pixels)}</height></size>"
            save_file(root / "JPEGImages" / f"{index}.png", pixels)
            save_file(root / "Annotations" / f"{index}.xml", f"<annotation>{size}\n{objects}</annotation>")
    return root


def write_coco(root, cells=(4, 4), images="{split}2017", file="annotations/instances_{split}2017.json"):
    for split, indices in SPLITS.items():
        content = {
            "images": [],
            "annotations": [],
            "categories": [{"id": 9, "name": "green"}, {"id": 4, "name": "red"}],
        }
        for index in indices:
            pixels, _, boxes = generate_scene(index, cells)
            save_file(root / images.format(split=split) / f"{index}.png", pixels)
            content["images"].append({"id": index, "file_name": f"{index}.png"})
            for left, top, *_, class_index in boxes:
                box = {"image_id": index, "category_id": (4, 9)[class_index], "bbox": [left, top, CELL, CELL]}
                content["annotations"].append(box)
        save_file(root / file.format(split=split), json.dumps(content))
    return root


def write_masks(root, cells=(4, 4), convert=lambda mask: mask, mask_pattern="{split}/masks/{index}.png"):
    for split, indices in SPLITS.items():
        for index in indices:
            pixels, mask, _ = generate_scene(index, cells)
            save_file(root / split / "images" / f"{index}.png", pixels)
            save_file(root / mask_pattern.format(split=split, index=index), convert(mask))
    return root


def write_texts(root):
    """Write images of one row of cells, each labelled with its R and G squares from left to right."""
    for split, indices in SPLITS.items():
        rows = ["file,text"]
        for index in indices:
            pixels, _, boxes = generate_scene(index, (1, 6))
            save_file(root / split / f"{index}.png", pixels)
            rows.append(f"{index}.png," + "".join("RG"[box[4]] for box in sorted(boxes)))
        save_file(root / split / "labels.csv", "\n".join(rows))
    return root


def create_colour_features(kernel, stride=None):
    """Return a 16-channel convolution whose even channels respond to red and odd channels to green."""
    conv = nn.Conv2d(3, 16, kernel, stride or kernel, bias=False)
    with torch.no_grad():
        conv.weight.mul_(0.02)
        for channel in range(16):
            conv.weight[channel, channel % 2] += 1 / conv.weight[0, 0].numel()
    return nn.Sequential(conv, nn.ReLU())


def create_class_head(background):
    """Return a head with red and green logits, and a background logit if `background` is "first" or "last"."""
    conv = nn.Conv2d(16, 2 + (background is not None), 1)
    with torch.no_grad():
        conv.weight.zero_(), conv.bias.zero_()
        for class_index in range(2):
            row = class_index + (background == "first")
            conv.weight[row, class_index::2], conv.bias[row] = 2.0, -8.0
    return conv


class Detector(nn.Module):
    def __init__(self, layout="columns"):
        super().__init__()
        self.layout, self.body, self.offsets = layout, create_colour_features(CELL), nn.Conv2d(16, 4, 1)
        self.scores = create_class_head("first" if layout == "pair" else None)
        rows, columns = torch.meshgrid(*[torch.arange(CELL / 2, SIDE, CELL)] * 2, indexing="ij")
        self.register_buffer("anchors", torch.stack([columns, rows, *[torch.full_like(rows, CELL)] * 2]).flatten(1))

    def forward(self, image):
        x = self.body(image)
        boxes, logits = self.anchors + 0.3 * self.offsets(x).flatten(2), self.scores(x).flatten(2)
        if self.layout == "pair":
            corners = torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)
            return corners.transpose(1, 2), logits.transpose(1, 2).softmax(2)
        if self.layout == "rows":
            return torch.cat([boxes, logits.amax(1, keepdim=True).sigmoid(), logits.sigmoid()], 1).transpose(1, 2)
        return torch.cat([boxes, logits.sigmoid()], 1)


class Segmenter(nn.Module):
    def __init__(self, upsamples=True):
        super().__init__()
        self.upsamples, self.body, self.scores, self.aux = (
            upsamples,
            create_colour_features(2),
            create_class_head("first"),
            nn.Conv2d(16, 3, 1),
        )

    def forward(self, image):
        x = self.body(image)
        out = F.interpolate(self.scores(x), (SIDE, SIDE), mode="bilinear") if self.upsamples else self.scores(x)
        return {"aux": self.aux(x), "out": out}


class OcrModel(nn.Module):
    """A CTC model with two time steps per cell, the second of which is always blank."""

    def __init__(self, layout="NTC", blank="first", output_activation=lambda x: x):
        super().__init__()
        self.layout, self.output_activation, self.body, self.scores = (
            layout,
            output_activation,
            create_colour_features((CELL, CELL // 2)),
            create_class_head(blank),
        )
        self.register_buffer("blank_mask", torch.tensor([1.0, 0.0] * 6))

    def forward(self, image):
        logits = self.output_activation(self.scores(self.body(image) * self.blank_mask).flatten(2))
        return logits.permute(*("NCT".index(axis) for axis in self.layout))
