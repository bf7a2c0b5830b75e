"""Runs a model on arrays or tables."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.runtime.failures import ModelError, Status, bad_artifact, last_error
from compiler.runtime.loaded import MAIN_ENTRY, WIDE_ENTRY, LoadedArtifact
from compiler.runtime.small_calls import MOST_SMALL_CALLS, SMALL_CALL_BYTES, SmallCall
from compiler.runtime.tables import TableSchema, as_type


def _address(array: np.ndarray) -> Any:
    try:  # several times quicker than numpy's way, which shows on one row of a table
        return ctypes.byref(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):  # it is read-only or empty
        return ctypes.c_void_p(array.ctypes.data)


def squeezed(outputs: list[np.ndarray], signature: Mapping[str, Any]) -> list[np.ndarray]:
    """Drops the free dimensions that are 1, where the source model does."""
    return [
        output.squeeze(tuple(axis for axis in spec.get("squeezed_axes", ()) if output.shape[axis] == 1))
        for output, spec in zip(outputs, signature["Outputs"])  # noqa: B905
    ]


class Model(LoadedArtifact):
    """A loaded artifact. Calls from several threads take turns; load one Model per thread to run them at once."""

    def _check_kind(self) -> None:
        if "Generation" in self.metadata:
            advice = "Use `neo-compile generate`, or in Python the Generator class."
            raise ModelError(f"This model generates text. {advice}", Status.BAD_CALL)

    def _set_up(self, folder: Path) -> None:
        self._entries = {}
        if hasattr(self._library, "NeoUseExactShapes"):  # format 1 has no other way
            self._call("NeoUseExactShapes")
        for name, signature in {**self.metadata.get("Entries", {}), MAIN_ENTRY: self.metadata["Model"]}.items():
            self._select(name)
            self._check_signature(signature)
            inputs = {spec["name"]: np.dtype(spec["dtype"]) for spec in signature["Inputs"]}
            self._entries[name] = inputs, [(spec["shape"], np.dtype(spec["dtype"])) for spec in signature["Outputs"]]
        self._inputs = self._entries[MAIN_ENTRY][0]
        self._squeezes = any("squeezed_axes" in spec for spec in self.metadata["Model"]["Outputs"])
        self._tables = TableSchema(self.metadata)
        self._set_input = "NeoLendInput" if hasattr(self._library, "NeoLendInput") else "SetDLRInput"
        self._small_calls: dict[object, SmallCall] = {}

    def _check_signature(self, signature: Mapping[str, Any]) -> None:
        """Arrays are sized from compiled.meta, so it must describe this very library."""
        for kind in ("Input", "Output"):
            specs = signature[kind + "s"]
            count, dtype, size, rank = ctypes.c_int(), ctypes.c_char_p(), ctypes.c_int64(), ctypes.c_int()
            self._call(f"GetDLRNum{kind}s", ctypes.byref(count))
            actual = []
            for i in range(count.value):
                self._call(f"GetDLR{kind}Type", i, ctypes.byref(dtype))
                self._call(f"GetDLR{kind}SizeDim", i, ctypes.byref(size), ctypes.byref(rank))
                actual.append(((dtype.value or b"").decode(), self._shape(kind, i, rank.value)))
            if actual != [(spec["dtype"], spec["shape"]) for spec in specs]:
                raise bad_artifact("compiled.meta and compiled.so come from different builds.")

    def _shape(self, kind: str, index: int, rank: int) -> list[int]:
        shape = (ctypes.c_int64 * rank)()
        self._call(f"GetDLR{kind}Shape", index, shape)
        return shape[:]

    @property
    def output_names(self) -> list[str]:
        return [spec["name"] for spec in self.metadata["Model"]["Outputs"]]

    def seed(self, value: int) -> None:
        """Makes the noise of the runs that follow repeatable, in a model that draws any."""
        with self._lock:
            if hasattr(self._library, "NeoSetSeed"):  # no older artifact draws noise
                self._call("NeoSetSeed", ctypes.c_int64(value))

    def _checked_run(self, entry: str, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """With the noise that the source was given when the artifact was checked."""
        self.seed(0)
        return squeezed(self._run_entry(entry, inputs), self.metadata["Model"])

    def _by_name(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, np.ndarray) and len(self._inputs) == 1:
            return dict.fromkeys(self._inputs, inputs)
        if not isinstance(inputs, Mapping):
            listed = isinstance(inputs, (list, tuple))
            arrays = inputs if listed and all(isinstance(x, (np.ndarray, np.generic)) for x in inputs) else [inputs]
            if len(arrays) != len(self._inputs):
                raise ModelError(
                    f"The model takes {len(self._inputs)} inputs, not {len(arrays)}: {self.input_names}.",
                    Status.BAD_CALL,
                )
            return {name: arrays[i] for i, name in enumerate(self._inputs)}
        if inputs.keys() != self._inputs.keys():
            raise ModelError(
                f"The model's inputs are {self.input_names}, but it was given {list(inputs)}.", Status.BAD_CALL
            )
        return inputs

    def run(self, inputs: Any) -> list[np.ndarray]:
        """Takes a dict of arrays by name, a list in the model's order, one array, or a table. Returns new arrays."""
        outputs = self._run_in_full_rank(inputs)
        return squeezed(outputs, self.metadata["Model"]) if self._squeezes else outputs

    def _run_in_full_rank(self, inputs: Any) -> list[np.ndarray]:
        arrays = (
            dict.fromkeys(self._inputs, inputs) if type(inputs) is np.ndarray and len(self._inputs) == 1 else inputs
        )
        kind = self._kind_of_call(arrays) if type(arrays) is dict else None
        if kind is None:
            return self._run_any(inputs)
        call = self._small_calls.get(kind)
        if call:
            return self._exclusively(self._run_small, call, arrays)
        outputs = self._run_any(inputs)
        is_small = sum(array.nbytes for array in (*arrays.values(), *outputs)) <= SMALL_CALL_BYTES
        if is_small and len(self._small_calls) < MOST_SMALL_CALLS and self._is_plain(inputs):
            self._small_calls[kind] = SmallCall([arrays[name] for name in self._inputs], outputs)
        return outputs

    def _kind_of_call(self, arrays: dict[Any, Any]) -> object:
        """The inputs' shapes, if they are arrays with the model's own names and types."""
        shapes = []
        for name, dtype in self._inputs.items():
            array = arrays.get(name)
            if type(array) is not np.ndarray or array.dtype != dtype:
                return None
            shapes.append(array.shape)
        return tuple(shapes) if len(arrays) == len(shapes) else None

    def _is_plain(self, inputs: Any) -> bool:
        """Whether they go to the main entry as they are."""
        if not hasattr(self._library, "NeoRunPacked") or self._tables.read(inputs) is not None:
            return False
        arrays = self._by_name(inputs)
        ranks = [len(spec["shape"]) for spec in self.metadata["Model"]["Inputs"]]
        return not self._tables.is_wide(arrays) and [arrays[name].ndim for name in self._inputs] == ranks

    def _run_small(self, call: SmallCall, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._select(MAIN_ENTRY)
        status = self._library.NeoRunPacked(
            self._pointer, call.plan, b"".join([arrays[it].tobytes() for it in self._inputs])
        )
        if status < 0:
            raise last_error(self._library)
        return self._outputs(MAIN_ENTRY) if status else [output.copy() for output in call.outputs]

    def _run_any(self, inputs: Any) -> list[np.ndarray]:
        if type(inputs) is np.ndarray and inputs.dtype.char == "f":
            return self._run_entry(MAIN_ENTRY, self._by_name(inputs))
        table = self._tables.read(inputs)
        if table is None:
            arrays = self._by_name(inputs)
            return self._run_entry(WIDE_ENTRY if self._tables.is_wide(arrays) else MAIN_ENTRY, arrays)
        entry = WIDE_ENTRY if table.is_wide else MAIN_ENTRY
        parts = [self._run_entry(entry, arrays) for arrays in table.batches()]
        outputs = parts[0] if len(parts) == 1 else [np.concatenate(pieces) for pieces in zip(*parts)]  # noqa: B905
        return self._tables.labelled(outputs) if table.is_named else outputs

    def _run_entry(self, entry: str, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        types = self._entries[entry][0]
        arrays = {name: as_type(name, value, types[name]) for name, value in inputs.items()}
        return self._exclusively(self._run, entry, arrays)

    def _run(self, entry: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        self._select(entry)
        for name, array in arrays.items():
            shape = struct.pack("q" * array.ndim, *array.shape)
            self._call(self._set_input, name.encode(), shape, _address(array), array.ndim)
        self._call("RunDLRModel")
        return self._outputs(entry)

    def _outputs(self, entry: str) -> list[np.ndarray]:
        outputs = []
        for i, (declared, dtype) in enumerate(self._entries[entry][1]):
            outputs.append(np.empty(self._shape("Output", i, len(declared)) if -1 in declared else declared, dtype))
            self._call("GetDLROutput", i, _address(outputs[-1]))
        return outputs

    def _profile(self, inputs: Any, runs: int) -> list[tuple[str, float, float]]:
        self.run(inputs)  # which selects their entry
        self._call("NeoStartProfile")
        for _ in range(runs):
            self.run(inputs)
        return self._profile_rows(runs)
