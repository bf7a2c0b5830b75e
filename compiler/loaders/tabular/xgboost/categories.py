"""The categories that XGBoost saves with a model, from version 3.1."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from compiler.loaders.tabular.input_columns import Coded
from compiler.loaders.tabular.versions import Version

_COUNTS_BYTES = (3, 4)  # earlier versions count characters, and then keep only that many bytes of UTF-8


def _texts(column: dict[str, Any], version: Version) -> Coded:
    data = np.array(column.get("utf8_bytes", column.get("values"))).astype(np.uint8).tobytes()
    spans = list(pairwise(map(int, column["offsets"])))
    if version >= _COUNTS_BYTES:
        return Coded([data[start:stop].decode() for start, stop in spans], "error", booster=True)
    text = data.decode(errors="ignore")
    cut = [(code, stop - start) for code, (start, stop) in enumerate(spans) if stop > len(text)]
    return Coded([text[start:stop] for start, stop in spans], "error", booster=True, cut=cut)


def read_categories(model: dict[str, Any], feature_types: Sequence[str], version: Version) -> dict[int, Coded]:
    found = {column: Coded(None, "missing", booster=True) for column, kind in enumerate(feature_types) if kind == "c"}
    for column, listed in enumerate(model.get("cats", {}).get("enc", ())):
        if len(listed.get("offsets", ())):
            found[column] = _texts(listed, version)
        elif len(listed.get("values", ())):
            found[column] = Coded(np.array(listed["values"]).tolist(), "error", booster=True)
    return found
