"""The kernels in which several threads share a row: reductions, softmax and normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.gpu import text
from compiler.gpu.packs import PackedStore, pack_type, read_pack, widest
from compiler.gpu.templates import Schedule, fill
from compiler.gpu.text import size
from compiler.ir.sizes import Size, ceildiv, estimate, product
from compiler.kernels.reduction import Reduction
from compiler.kernels.rows import RowNormalize, RowSoftmax
from compiler.kernels.scalar_ops import identity
from compiler.targets import Gpu

_TERMS_PER_THREAD = 4  # below this, sharing a row costs more than it saves
_LONG_ROW = 256  # a row this long is shared even where its neighbours lie closer in memory
_BLOCK = 256
_WARP = 32  # threads that run in step
_MOST_HELD = 4  # packs, in each thread's registers


def share(name: str, combine: str, dtype: str, width: int) -> str:
    """Combines a variable over `width` threads. The kernel declares `lane` and `partial`."""
    return fill(
        "share", name=name, width=width, type=text.compute_type(dtype), combine=text.apply(combine, dtype, "a", "b")
    )


class _Rows:
    """Rows of any length, which are read again for each fold."""

    fold_template = "fold"

    def __init__(self, gpu: Gpu, dtype: str, kept: Sequence[Size], length: Size, width: int) -> None:
        self.gpu = gpu
        self.dtype = dtype
        self.rows = product(kept)
        self.width = width
        self.folds: list[str] = []
        position, self.at = text.unravel("row", kept, "p")
        self.values: dict[str, object] = {
            "type": text.compute_type(dtype),
            "width": width,
            "length": size(length),
            "rows": size(self.rows),
            "position": position,
            "block": _BLOCK,
        }

    def fold(self, name: str, combine: str, term: str, steps: str = "") -> None:
        start = text.literal(identity(combine, self.dtype), self.dtype)
        combined = text.apply(combine, self.dtype, "a", "b")
        own = fill(self.fold_template, name=name, start=start, combine=combined, term=term, steps=steps, **self.values)
        self.folds += [own, share(name, combine, self.dtype, self.width)]

    def schedule(self, template: str, **values: object) -> Schedule:
        body = fill(template, folds="\n".join(self.folds), **self.values, **values)
        return Schedule(body, ceildiv(self.rows, self.gpu.threads // self.width))


def _width(gpu: Gpu, length: Size) -> int:
    useful = max(1, estimate(length) // _TERMS_PER_THREAD)
    return min(gpu.threads, 1 << useful.bit_length() - 1)


def schedule_reduction(kernel: Reduction, gpu: Gpu, aligned: bool) -> Schedule:
    length = product(kernel.reduced)
    width = 1 if kernel.along_kept and estimate(length) < _LONG_ROW else _width(gpu, length)
    rows = _Rows(gpu, kernel.term.formula.dtype, kernel.store.output.shape, length, width)
    position, reduced = text.unravel("at", kernel.reduced, "r")
    steps, term = text.evaluate(kernel.term, 0, [*rows.at, *reduced])
    rows.fold("total", kernel.combine, term, f"{position}\n{steps}")
    store = PackedStore(kernel.store, len(kernel.tensors), 1)
    return rows.schedule("rows", stored=1, store=store.store(rows.at, "total"))


def _statistics(kernel: RowSoftmax | RowNormalize, rows: _Rows, x: str) -> str:
    """Adds the folds over the element `x`, and returns that element's result."""
    length = size(kernel.data.shape[-1])
    if isinstance(kernel, RowSoftmax):
        rows.fold("peak", "maximum", x)
        rows.fold("total", "add", f"exp({x} - peak)")
        return f"{x} - peak - log(total)" if kernel.log else f"exp({x} - peak) / total"
    if kernel.centre:
        rows.fold("total", "add", x)
        x = f"({x} - total / {length})"
    rows.fold("squares", "add", f"{x} * {x}")
    return f"{x} * (1 / sqrt(squares / {length} + {text.literal(kernel.epsilon, kernel.data.dtype)}))"


def _held_rows(kernel: RowSoftmax | RowNormalize, gpu: Gpu, length: int, store: PackedStore) -> Schedule:
    data = kernel.data
    packs = length // store.width
    threads = max(min(packs, _WARP), -(-packs // _MOST_HELD))
    rows = _Rows(gpu, data.dtype, data.shape[:-1], length, 1 << (threads - 1).bit_length())
    rows.fold_template = "held_fold"
    rows.values |= {"turns": -(-packs // rows.width), "pack_length": store.width}
    result = _statistics(kernel, rows, text.widened("held[turn].at[part]", data.dtype))
    position = [*rows.at, "at"]
    return rows.schedule(
        "held_rows",
        data_pack=pack_type(data.dtype, store.width),
        pack=store.pack,
        read=read_pack(0, data, text.offset(data, position), store.width),
        compute=store.compute(position, "values[turn]", result),
        write=store.write(position, "values[turn]"),
    )


def schedule_statistics(kernel: RowSoftmax | RowNormalize, gpu: Gpu, aligned: bool) -> Schedule:
    *kept, length = kernel.data.shape
    packed = PackedStore(kernel.store, len(kernel.tensors), widest(aligned, kernel.data, kernel.store.output))
    if isinstance(length, int) and length <= _MOST_HELD * packed.width * gpu.threads:
        return _held_rows(kernel, gpu, length, packed)
    rows = _Rows(gpu, kernel.data.dtype, kept, length, _width(gpu, length))
    position = [*rows.at, "at"]
    result = _statistics(kernel, rows, text.load(0, kernel.data, position))
    store = PackedStore(kernel.store, len(kernel.tensors), 1)
    return rows.schedule("rows", stored=size(length), store=store.store(position, result))
