"""Lets an exported program that returns one of transformers' ModelOutput classes be opened without transformers."""

from __future__ import annotations

import re
import zipfile
from typing import Any

from torch.utils import _pytree as pytree

_CLASS = re.compile(rb'"type\\*": ?\\*"(transformers\.[\w.]*Output\w*)\\*"')


def _flatten(fields: dict[str, Any]) -> tuple[list[Any], list[str]]:
    return list(fields.values()), list(fields)


def _flatten_with_keys(fields: dict[str, Any]) -> tuple[list[Any], list[str]]:
    return [(pytree.MappingKey(key), value) for key, value in fields.items()], list(fields)


def _stand_in_for(name: str) -> None:
    kind = type(name.rpartition(".")[2], (dict,), {})
    pytree.register_pytree_node(
        kind,
        _flatten,
        lambda values, keys: kind(zip(keys, values, strict=True)),
        serialized_type_name=name,
        flatten_with_keys_fn=_flatten_with_keys,
    )


def register_model_outputs(bundle: zipfile.ZipFile) -> None:
    """Each becomes a dict of its fields."""
    for entry in bundle.namelist():
        if entry.endswith(".json"):
            for name in {found.decode() for found in _CLASS.findall(bundle.read(entry))}:
                if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                    _stand_in_for(name)
