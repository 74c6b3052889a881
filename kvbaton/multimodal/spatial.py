"""Ready-made schemas for answers that point into an image: `structured_outputs: {"spatial": NAME}`."""

import json
import re
from typing import Any

SCALE = 1000
"""Coordinates go from 0 to this, across the upright image's width and down its height."""


def _record(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _list(items: dict[str, Any], least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


_COORDINATE = {"type": "integer", "minimum": 0, "maximum": SCALE}
_POINT = _list(_COORDINATE, 2, 2)
_BOX = _list(_COORDINATE, 4, 4)
_LABEL = {"type": "string", "maxLength": 40}
SCHEMAS = {
    "points": _list(_record(label=_LABEL, point=_POINT), 0, 32),
    "boxes": _list(_record(label=_LABEL, box=_BOX), 0, 32),
    "outlines": _list(_record(label=_LABEL, outline=_list(_POINT, 3, 32)), 0, 8),
    # As Qwen's models were trained to answer, with the place first.
    "point_2d": _list(_record(point_2d=_POINT, label=_LABEL), 0, 32),
    "bbox_2d": _list(_record(bbox_2d=_BOX, label=_LABEL), 0, 32),
}


def read_answer(text: str) -> list[dict[str, Any]]:
    """What an answer has found. With no schema to hold it, Qwen writes its JSON in a Markdown block."""
    block = re.search(r"```(?:json)?(.*?)```", text, re.DOTALL)
    found = json.loads(block[1] if block else text)
    return found if isinstance(found, list) else [found]


def to_pixels(found: dict[str, Any], width: int, height: int) -> list[tuple[float, float]]:
    """A point, or the corners of a box or an outline, in the upright image at any size."""
    if box := found.get("box") or found.get("bbox_2d"):
        left, top, right, bottom = box
        corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    else:
        corners = found.get("outline") or [found.get("point") or found["point_2d"]]
    return [(x * width / SCALE, y * height / SCALE) for x, y in corners]
