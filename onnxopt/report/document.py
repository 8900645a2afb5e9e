"""Results as JSON, and the schema of that JSON. Both follow from the fields of the dataclasses."""

from __future__ import annotations

import dataclasses
import json
import math
import types
from collections.abc import Mapping
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import numpy as np

# Goes up when a field is removed or changes its meaning, and not when one is added.
FORMAT_VERSION = 1

_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", types.NoneType: "null"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Document:
    """What a command answers."""

    format_version: int = FORMAT_VERSION

    def to_dict(self) -> dict[str, Any]:
        return dict(as_json(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"


def as_json(item: Any) -> Any:
    """Plain dicts, lists and scalars. JSON has no NaN or infinity, so those become null."""
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, float):
        return item if math.isfinite(item) else None
    if isinstance(item, list | tuple):
        return [as_json(each) for each in item]
    if isinstance(item, np.ndarray | np.generic):
        return as_json(item.tolist())
    if isinstance(item, Mapping):
        return {str(key): as_json(value) for key, value in item.items()}
    if dataclasses.is_dataclass(item):
        return {field.name: as_json(getattr(item, field.name)) for field in dataclasses.fields(item)}
    return str(item)


def _has_default(field: dataclasses.Field[Any]) -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def json_schema(document: type[Document]) -> dict[str, Any]:
    definitions: dict[str, Any] = {}

    def describe(hint: Any) -> dict[str, Any]:
        origin, arguments = get_origin(hint), get_args(hint)
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            fields = {name: describe(each) for name, each in get_type_hints(hint).items()}
            # A field with a default may be newer than a stored document.
            required = [each.name for each in dataclasses.fields(hint) if not _has_default(each)]
            definitions[hint.__name__] = {"type": "object", "properties": fields, "required": required}
            return {"$ref": f"#/$defs/{hint.__name__}"}
        if origin in (Union, types.UnionType):
            return {"anyOf": [describe(each) for each in arguments]}
        if origin is Literal:
            return {"enum": list(arguments)}
        if origin in (list, tuple):
            return {"type": "array", "items": describe(arguments[0])}
        if origin is dict:
            return {"type": "object", "additionalProperties": describe(arguments[1])}
        return {} if hint is Any else {"type": ["number", "null"] if hint is float else _JSON_TYPES[hint]}

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"onnxopt {document.__name__}, format {FORMAT_VERSION}",
        **describe(document),
        "$defs": definitions,
    }
