"""Ready-made schemas for answers that point into an image: `structured_outputs: {"spatial": NAME}`."""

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
_LABEL = {"type": "string", "maxLength": 40}
SCHEMAS = {
    "points": _list(_record(label=_LABEL, point=_POINT), 0, 32),
    "boxes": _list(_record(label=_LABEL, box=_list(_COORDINATE, 4, 4)), 0, 32),
    "outlines": _list(_record(label=_LABEL, outline=_list(_POINT, 3, 32)), 0, 8),
}
