"""SuperCLEVR counting, with the objects' regions where the scene files exist."""

import functools
from pathlib import Path

from pointrft.data.cells import get_other_columns, parse_images, parse_text
from pointrft.data.records import Box, Example
from pointrft.data.tables import RawRecord, Row, read_json_document, read_json_records
from pointrft.utils.errors import PointRftError

from .common import RowContext

# Half an object's side at a depth of 1, as a fraction of the image's width. Estimated from the demo renders.
_HALF_SIDES = {"large": 1.2, "small": 0.7}


def parse_counting_row(row: Row, context: RowContext) -> list[Example]:
    name, question, answer = (parse_text(row, key) for key in ("image_path", "question", "ground_truth"))
    images = parse_images(row, "image_path", context.get_image_directory())
    regions = _find_regions(context.file.parent, Path(name))
    columns = get_other_columns(row, ("image_path", "question", "ground_truth"))
    return [
        Example(
            context.source,
            images,
            question,
            answer,
            "",
            regions,
            columns,
            context.row_id,
            dataset="superclevr",
        )
    ]


def _find_regions(directory: Path, image: Path) -> tuple[Box, ...]:
    if (file := directory / "scenes" / f"{image.stem}.json").exists():
        return _parse_scene_boxes(RawRecord(str(file), "row", 1, read_json_document(file)))
    if (file := directory / "superCLEVR_scenes.json").exists():
        return _read_all_scenes(file).get(image.name, ())
    return ()


@functools.lru_cache(maxsize=1)
def _read_all_scenes(file: Path) -> dict[str, tuple[Box, ...]]:
    return {record.row["image_filename"]: _parse_scene_boxes(record) for record in read_json_records(file)}


def _parse_scene_boxes(scene: RawRecord) -> tuple[Box, ...]:
    try:
        if masks := scene.row.get("obj_mask_box"):
            boxes = (map(float, mask["obj"][0]) for mask in masks.values())
            return tuple((x, y, x + width, y + height) for x, y, width, height in boxes if width)
        return tuple(map(_estimate_box, scene.row["objects"]))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise PointRftError(f"{scene.source} is not a SuperCLEVR scene: {error!r}") from None


def _estimate_box(scene_object: Row) -> Box:
    """A scene without masks gives only each object's center and depth."""
    (x, y, depth), (width, height) = (map(float, values) for values in scene_object["pixel_coords"])
    half_side = round(_HALF_SIDES[scene_object["size"]] * width / depth)
    return max(0, x - half_side), max(0, y - half_side), min(width, x + half_side), min(height, y + half_side)
