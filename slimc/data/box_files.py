"""Readers for box annotations in YOLO text, Pascal VOC XML and COCO JSON formats."""

import logging
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import pydantic
from defusedxml import DefusedXmlException, ElementTree

from slimc.data.boxes import CROWD, DIFFICULT, PLAIN, ImageObjects
from slimc.data.file_matching import find_annotation_files, find_path_ignoring_case, normalize_filename
from slimc.data.image_files import MAX_DIRECTORY_DEPTH, list_directory
from slimc.data.layouts import ImageListing
from slimc.data.listed_splits import DataYaml
from slimc.data.split_names import parse_split_name
from slimc.errors import InputError
from slimc.utils.files import read_bytes, read_lines, read_text

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**20  # per YOLO or VOC annotation file
MAX_JSON_BYTES = 128 * 2**20
_LABEL_DIRECTORIES = ("labels", "annotations", "label", "annotation", "xmls", "xml")
_MAX_JSON_FILES = 32  # per directory searched
_OTHER_COCO_FILES = ("captions", "person_keypoints", "panoptic", "image_info")


@dataclass(frozen=True)
class BoxAnnotations:
    """The objects of each annotated image, and the class names in the dataset's order."""

    format: str
    objects: dict[str, ImageObjects]
    names: dict[Hashable, str] = field(default_factory=dict)
    missing_file_count: int = 0  # images without an annotation file, which have no objects


def read_boxes(source: Path, images: Sequence[str], other_images: Sequence[str], split: str) -> BoxAnnotations | None:
    """Detect the annotation format and read the boxes of `images`; return None if there are no annotations.

    `source` is the `--data` path, `split` is the split that `images` belong to, and `other_images` are the images of
    the other split.
    """
    if source.suffix.lower() == ".json":
        return (
            _read_coco_boxes(source, images, other_images, split)
            or _read_voc_boxes(images)
            or _read_yolo_boxes(source, images)
        )
    return (
        _read_yolo_boxes(source, images)
        or _read_voc_boxes(images)
        or _read_coco_boxes(source, images, other_images, split)
    )


def _read_per_image_files(
    images: Sequence[str], suffix: str, read_file: Callable[[Path], ImageObjects]
) -> tuple[dict[str, ImageObjects], int]:
    """Return the objects of each image, and the number of images without an annotation file."""

    def get_image_stems(name: str) -> list[str]:
        return [name[: -len(suffix)]] if name.lower().endswith(suffix) else []

    files = find_annotation_files(images, _LABEL_DIRECTORIES, get_image_stems, search_image_directory=True)
    objects = (
        {image: read_file(files[image]) if image in files else ImageObjects() for image in images} if files else {}
    )
    return objects, len(images) - len(files)


def _read_yolo_boxes(source: Path, images: Sequence[str]) -> BoxAnnotations | None:
    objects, missing_file_count = _read_per_image_files(images, ".txt", _read_yolo_file)
    if not objects:
        return None
    if data_yaml := DataYaml.find_in(source):
        return BoxAnnotations("YOLO", objects, {**data_yaml.class_names}, missing_file_count)  # type: ignore[dict-item]
    names_file = (
        find_path_ignoring_case(source, "classes.txt")
        or find_path_ignoring_case(source, "labels", "classes.txt")
        or find_path_ignoring_case(source, "obj.names")
    )
    names = [line.strip() for _, line in read_lines(names_file, "class list", MAX_FILE_BYTES)] if names_file else []
    return BoxAnnotations("YOLO", objects, dict(enumerate(names)), missing_file_count)


def _read_yolo_file(path: Path) -> ImageObjects:
    objects = ImageObjects(reference_size=(1, 1))
    for line_number, line in read_lines(path, "YOLO annotation file", MAX_FILE_BYTES):
        try:
            index, *values = map(float, line.split())
        except ValueError:
            index, values = math.nan, []
        is_box = len(values) in (4, 5)  # a fifth value is a confidence
        if not (index.is_integer() and index >= 0 and (is_box or (len(values) >= 6 and len(values) % 2 == 0))):
            raise InputError(
                f"{path}, line {line_number} is {line[:60]!r}. "
                "Expected a class index, then centre x, centre y, width and "
                "height, or a polygon's points, separated by spaces and with a dot for decimals."
            )
        if max(values[:4]) > 2:
            raise InputError(
                f"{path}, line {line_number} has the coordinate {max(values[:4]):g}, which appears to be in pixels. "
                "Divide by the image width and height."
            )
        if is_box:
            x, y, width, height = values[:4]
            objects.add_object((x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(index))
        else:
            objects.add_object((min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])), int(index))
    return objects


def _read_voc_boxes(images: Sequence[str]) -> BoxAnnotations | None:
    objects, missing_file_count = _read_per_image_files(images, ".xml", _read_voc_file)
    names = sorted({str(name) for image_objects in objects.values() for name in image_objects.classes})
    return (
        BoxAnnotations("Pascal VOC", objects, {name: name for name in names}, missing_file_count) if objects else None
    )


def _read_voc_file(path: Path) -> ImageObjects:
    content = read_bytes(path, "VOC annotation file", MAX_FILE_BYTES).strip(b" \t\r\n")
    if not content:
        return ImageObjects()
    try:
        root = ElementTree.fromstring(content)
    except DefusedXmlException:
        raise InputError(f"{path} declares XML entities, which slimc does not expand. Remove its DOCTYPE.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML: {error}.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()

    def parse_number(parent: Element, name: str, default: str = "") -> float:
        text = (parent.findtext(name) or "").strip() or default
        try:
            return float(text)
        except ValueError:
            raise InputError(f"{path} has {text!r} for {name}. Expected a number, with a dot for decimals.") from None

    width, height = parse_number(root, "size/width", "0"), parse_number(root, "size/height", "0")
    objects = ImageObjects((width, height) if width > 0 and height > 0 else None)
    for object_element in root.iterfind("object"):
        if not (name := (object_element.findtext("name") or "").strip()):
            raise InputError(f"{path} has an <object> without a <name>. Add the class name.")
        corners = tuple(parse_number(object_element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
        difficult = (object_element.findtext("difficult") or "").strip().lower() in ("1", "true")
        objects.add_object(corners, name, DIFFICULT if difficult else PLAIN)
    return objects


class _Entry(pydantic.BaseModel, coerce_numbers_to_str=True):
    pass


class _Image(_Entry):
    id: int | str = pydantic.Field(union_mode="left_to_right")
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(_Entry):
    image_id: int | str = pydantic.Field(union_mode="left_to_right")
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None


class _Category(_Entry):
    id: int
    name: str


class _Coco(_Entry):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def _find_coco_files(source: Path, images: Sequence[str]) -> Iterator[Path]:
    image_directory = Path(images[0]).parent
    roots = [source] if source.is_dir() else [source.parent]
    directories = dict.fromkeys([image_directory, image_directory.parent, *roots])
    for directory in (
        *directories,
        *filter(None, (find_path_ignoring_case(directory, "annotations") for directory in directories)),
    ):
        names = (
            [name for name in list_directory(directory)[1] if name.lower().endswith(".json")]
            if directory.is_dir()
            else []
        )
        yield from (
            directory / name for name in names[:_MAX_JSON_FILES] if not name.lower().startswith(_OTHER_COCO_FILES)
        )


def _read_coco_boxes(
    source: Path, images: Sequence[str], other_images: Sequence[str], split: str
) -> BoxAnnotations | None:
    explicit_files = [source] if source.suffix.lower() == ".json" else []
    files = [*explicit_files, *_find_coco_files(source, images)]
    split_priority = (split, None, "test") if split == "val" else (split, None)
    ranked = [file for name in split_priority for file in files if parse_split_name(file.stem) == name]
    ranked.sort(key=lambda file: file not in explicit_files)
    return next(filter(None, (_read_coco_file(file, images, other_images) for file in dict.fromkeys(ranked))), None)


def read_coco_splits(source: Path, images: Sequence[str]) -> list[ImageListing]:
    """Split one directory's `images` by its training and validation COCO files; return [] unless both exist."""
    files = {parse_split_name(file.stem): file for file in _find_coco_files(source, images)}
    pair = files.get("train"), files.get("val") or files.get("test")
    annotations = [_read_coco_file(file, images, ()) for file in pair if file and all(pair)]
    splits = [list(boxes.objects) for boxes in annotations if boxes]
    return [ImageListing(splits[0]), ImageListing(splits[1], is_test="val" not in files)] if len(splits) == 2 else []


def _read_coco_file(file: Path, images: Sequence[str], other_images: Sequence[str]) -> BoxAnnotations | None:
    text = read_text(file, "COCO file", MAX_JSON_BYTES)
    if '"annotations"' not in text:
        logger.debug("Skipping %s: it has no COCO annotations key", file)
        return None
    try:
        content = _Coco.model_validate_json(text)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        raise InputError(f"{file} is not a COCO file of boxes. At {location}: {first_error['msg']}.") from None
    objects: dict[str, ImageObjects] = {}
    by_id: dict[int | str, ImageObjects] = {}
    for path, image in _match_coco_images(content.images, images, other_images).items():
        reference_size = (image.width, image.height) if image.width and image.height else None
        objects[path] = by_id.setdefault(image.id, ImageObjects(reference_size))
    names: dict[Hashable, str] = {
        entry.id: entry.name for entry in sorted(content.categories, key=lambda category: category.id)
    }
    for annotation in content.annotations:
        if annotation.category_id not in names:
            raise InputError(f"{file} has category_id {annotation.category_id}, which is not in 'categories'.")
        if annotation.image_id in by_id:
            x, y, width, height = annotation.bbox
            by_id[annotation.image_id].add_object(
                (x, y, x + width, y + height), annotation.category_id, CROWD * bool(annotation.iscrowd)
            )
    return BoxAnnotations("COCO", objects, names) if objects else None


def _match_coco_images(
    entries: Sequence[_Image], images: Sequence[str], other_images: Sequence[str]
) -> dict[str, _Image]:
    """Map each image path to the COCO entry with which it shares the longest path suffix.

    File names alone are ambiguous: video frames often have the same name in many directories.
    """
    depth = max((len(_list_path_suffixes(entry.file_name)) for entry in entries), default=1)
    known_suffixes = {suffix for path in (*images, *other_images) for suffix in _list_path_suffixes(path, depth)}
    entries_by_suffix: dict[str | None, _Image] = {}
    for entry in entries:
        entries_by_suffix.setdefault(
            next((suffix for suffix in _list_path_suffixes(entry.file_name) if suffix in known_suffixes), None), entry
        )
    matches = {
        path: next(filter(None, map(entries_by_suffix.get, _list_path_suffixes(path, depth))), None) for path in images
    }
    return {path: entry for path, entry in matches.items() if entry}


def _list_path_suffixes(path: str, max_depth: int = MAX_DIRECTORY_DEPTH) -> list[str]:
    """Return the normalized suffixes of `path`, longest first: b/c.png, then c.png."""
    parts = normalize_filename(path).replace("\\", "/").split("/")[-max_depth:]
    return ["/".join(parts[start:]) for start in range(len(parts))]
