"""A model's variables under today's names. Each is ticked off as it is read, so that none is silently ignored."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from compiler.errors import InputError
from compiler.ir.transformer import Matrix
from compiler.loaders.ctranslate2.model_file import ModelFile
from compiler.runtime.names import show_names

NEWEST_REVISION = 7
_FIXED_HEADS = {"TransformerBase": 8, "TransformerBig": 16, "TransformerSpec": 0}
_OLD_INT16_SCALE = 1000
# The first revision kept OpenNMT-tf's names.
_FIRST_NAMES = (
    (r"^transformer/|:0(?=$|_scale)", ""),
    (r"w_embs", "embeddings/weight"),
    (r"kernel", "weight"),
    (r"LayerNorm", "layer_norm"),
    (r"dense", "projection"),
    (r"conv1d(?!_)", "linear_0"),
    (r"conv1d_", "linear_"),
    (r"masked_multi_head", "self_attention"),
    (r"^(encoder/.*)multi_head", r"\1self_attention"),
    (r"multi_head", "attention"),
)
_ONCE_FOR_BOTH = ("num_heads", "pre_norm", "activation", "embeddings_merge")  # before revision 5
# These matter only to alignments, or to other settings that are refused.
_UNUSED = re.compile(
    r"(.*/)?(alignment_\w+|alibi_use_positive_positions|scale_alibi|embeddings_merge|multi_query_attention)"
)
_SWITCHES = re.compile(r".*/(alibi|layer_norm_use_residual|sliding_window|final_logit_softcapping)")


def _todays_name(name: str) -> str:
    for pattern, new in _FIRST_NAMES:
        name = re.sub(pattern, new, name)
    return name


class Variables:
    def __init__(self, file: ModelFile) -> None:
        if file.specification not in _FIXED_HEADS:
            raise InputError(
                f"The CTranslate2 model is a {file.specification!r:.60}, and only a translator's TransformerSpec is "
                "supported. Compile the Hugging Face folder that it was converted from."
            )
        if file.revision > NEWEST_REVISION:
            raise InputError(
                f"The model has revision {file.revision} of TransformerSpec. The newest known is {NEWEST_REVISION}."
            )
        self._arrays = {_todays_name(name) if file.revision == 1 else name: it for name, it in file.variables.items()}
        if file.revision < 3:
            self._arrays["num_heads"] = np.array(_FIXED_HEADS[file.specification])
        for name in self._arrays.keys() & _ONCE_FOR_BOTH if file.revision < 5 else ():
            self._arrays |= dict.fromkeys((f"encoder/{name}", f"decoder/{name}"), self._arrays.pop(name))
        self._unread = set(self._arrays)
        self._matrices: dict[int, Matrix] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def array(self, name: str, *shape: int | None) -> np.ndarray:
        """None stands for any extent."""
        if name not in self._arrays:
            raise InputError(f"The CTranslate2 model lacks the variable {name!r}.")
        self._unread.discard(name)
        array = self._arrays[name]
        if array.ndim != len(shape) or any(
            wanted not in (None, found) for wanted, found in zip(shape, array.shape, strict=True)
        ):
            wanted = ", ".join("any" if extent is None else str(extent) for extent in shape)
            raise InputError(
                f"The CTranslate2 model's {name!r} has shape {list(array.shape)}, where [{wanted}] is needed."
            )
        return array

    def floats(self, name: str, *shape: int | None) -> np.ndarray:
        return self.array(name, *shape).astype(np.float32)

    def setting(self, name: str, otherwise: Any) -> Any:
        """An int8 is a flag or a choice, and other types are amounts."""
        return self.array(name).item() if name in self else otherwise

    def text(self, name: str, otherwise: str) -> str:
        return self.array(name, None).tobytes().decode(errors="replace") if name in self else otherwise

    def matrix(self, name: str, rows: int | None, columns: int | None) -> Matrix:
        stored = self.array(name, rows, columns)
        scale = None
        if stored.dtype.kind == "i":
            scale_name = f"{name}_scale"
            is_single = scale_name not in self or self._arrays[scale_name].ndim == 0
            if stored.dtype == np.int16 and is_single:
                steps = np.full(len(stored), self.setting(scale_name, _OLD_INT16_SCALE), np.float32)
            else:
                steps = self.floats(scale_name, len(stored))
            if not (steps > 0).all():
                raise InputError(f"The CTranslate2 model is damaged: {scale_name!r} is not positive.")
            scale = 1 / steps
        return self._matrices.setdefault(id(stored), Matrix((stored,), stored.dtype.name, scale))

    def refuse_unread(self) -> None:
        unread = [name for name in sorted(self._unread) if not _UNUSED.fullmatch(name)]
        if names := [name for name in unread if not _SWITCHES.fullmatch(name) or self._arrays[name].any()]:
            raise InputError(f"The CTranslate2 model has {show_names(names)}, which is not supported.")
