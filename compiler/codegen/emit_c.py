"""Writes a driver program as C. Text from the model appears only inside string literals, with every byte escaped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.codegen.levels import Level
from compiler.ir import sizes
from compiler.ir.empty_sizes import emptying_symbols
from compiler.ir.sizes import Size, Symbol
from compiler.kernels.bands import Bands
from compiler.kernels.interface import Kernel
from compiler.lowering.memory_plan import Region, plan_memory
from compiler.lowering.preparation import Preparation, plan_preparation
from compiler.lowering.program import (
    Block,
    Buffer,
    Call,
    Fail,
    GpuKernel,
    If,
    Loop,
    Program,
    ReadSize,
    Require,
    SetSize,
    View,
)
from compiler.targets import Device

_FUNCTIONS = {name: f"neo_{name}({{}}, {{}})".format for name in ("add", "mul", "floordiv", "min", "max")}
_MAX_LAYER_TEXT = 400
Names: TypeAlias = Mapping[Kernel | GpuKernel, str]


def c_string(text: str) -> str:
    data = text.encode("utf-8", "replace")
    return '"' + "".join(chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}" for byte in data) + '"'


def _size(size: Size) -> str:
    return str(sizes.translate(size, lambda symbol: f"size[{symbol.index}]", _FUNCTIONS))


def _count(shape: sizes.Shape, factor: int = 1) -> str:
    """Multiplied as factors: expanded, a saturated term could cancel against another."""
    fixed = sizes.product(extent for extent in shape if isinstance(extent, int)) * factor
    total = str(fixed)
    for extent in shape:
        if not isinstance(extent, int):
            total = f"neo_mul({total}, neo_max({_size(extent)}, 0))"
    return total


def _array(kind: str, items: Iterable[object]) -> str:
    """Ends with a zero, which also keeps it from being empty."""
    return f"({kind}[]){{{', '.join([*map(str, items), '{0}' if kind.endswith('neo_tensor') else '0'])}}}"


def _wrapper(kernel: Kernel | GpuKernel, name: str) -> Iterator[str]:
    count = len(kernel.tensors)
    tensors = "".join(f"t[{i}], " for i in range(count))
    yield f"int32_t {name}({'void*, ' * count}const int64_t*, int32_t*, int32_t, int32_t);"
    yield f"static int32_t call_{name}(void* const* t, const int64_t* size, int32_t task, int32_t tasks) {{"
    yield f"  int32_t fault = 0;\n  {name}({tensors}size, &fault, task, tasks);\n  return fault;\n}}"


def suffix(level: int) -> str:
    """Keeps the names of a level's functions apart from those of the others."""
    return f"_level{level}" if level else ""


class _Driver:
    def __init__(
        self,
        program: Program,
        name: str,
        level: Level,
        names: Names,
        weights: Mapping[Buffer, int],
        prepared: Preparation,
    ):
        self.program = program
        self.target = level.target
        self.names = names
        self.name = name
        self.regions = plan_memory(program)
        inputs = [view.shape for view in program.inputs.values()]
        emptying = emptying_symbols(inputs, [view.shape for _, view in program.outputs])
        self.emptying = [symbol for symbol in program.symbols if symbol in emptying]
        banded = dict.fromkeys(call.kernel for call in program.calls() if isinstance(call.kernel, Bands))
        self.bands = {kernel: f"bands_{self.name}_{number}" for number, kernel in enumerate(banded)}
        self.kernel_numbers = {kernel: number for number, kernel in enumerate(names)}
        self.call_numbers = {id(call): number for number, call in enumerate(program.calls())}
        # A buffer's space, as `neo_abi.h` numbers them, and its offset there.
        self.places = {buffer: (0, str(offset)) for buffer, offset in weights.items()}
        self.places |= {view.buffer: (1 + (view.buffer.input_index or 0), "0") for view in program.inputs.values()}
        self.first_slots: list[int] = []
        self.slot_count = 0
        for space, region in enumerate(self.regions, start=1 + len(program.inputs)):
            self.first_slots.append(self.slot_count)
            self.places |= {buffer: (space, str(offset)) for buffer, offset in region.offsets.items()}
            for number, tenants in enumerate(region.slots, start=self.slot_count):
                self.places |= dict.fromkeys(tenants, (space, f"slot[{number}]"))
            self.slot_count += len(region.slots) + 1
        # Prepared weights have the last region, which a level's first entry reserves at load and the others share.
        self.prepared = prepared
        prepared_space = 1 + len(program.inputs) + len(self.regions)
        self.places |= {buffer: (prepared_space, str(offset)) for buffer, offset in self.prepared.offsets.items()}

    def place(self, view: View, form: str = "{{{}, {}}}") -> str:
        space, start = self.places[view.buffer]
        offset = view.offset * np.dtype(view.layout.dtype).itemsize
        return form.format(space, f"{start} + {_size(offset)}" if offset != 0 else start)

    def address(self, view: View) -> str:
        return self.place(view, "(void*)(run->spaces[{}] + {})")

    def addresses(self, call: Call) -> str:
        return f"(void* const[]){{{', '.join(map(self.address, call.arguments))}}}"

    def band_loop(self, bands: Bands, name: str) -> Iterator[str]:
        (slots, slot_bytes), symbols = bands.tensors[0].shape, len(self.program.symbols)
        yield f"static int32_t call_{name}(void* const* t, const int64_t* given, int32_t task, int32_t tasks) {{"
        local = f"NEO_BAND_SIZES + {len(bands.derived)}"
        yield f"  int32_t fault = 0;\n  int64_t table[{local} + {symbols}], *size = table + {local};"
        yield f"  for (int i = 0; i < {symbols}; i++) size[i] = given[i];"
        shape = ", ".join(map(_size, (bands.outer, bands.rows, bands.height, bands.grain, slots)))
        yield f"  for (neo_bands bands = neo_share_bands(size, {shape}, task, tasks); neo_next_band(&bands, size);) {{"
        starts = [
            f"(char*)t[0] + task * {_size(slot_bytes)}",
            *(f"(char*)t[{i}]" for i in range(1, len(bands.tensors))),
        ]
        yield from (f"    size[{symbol.index}] = {_size(size)};" for symbol, size in bands.derived)
        for stage in bands.stages:
            tensors = "".join(f"{starts[i]} + {_size(offset)}, " for i, offset in stage.arguments)
            guard = "if (!size[NEO_PREVIOUS]) " if stage.once else ""
            yield f"    {guard}{self.names[stage.kernel]}({tensors}size, &fault, 0, 1);"
        yield "  }\n  return fault;\n}"

    def reserve(self, after: Symbol | None, keep: bool = False) -> Iterator[str]:
        for number, region in enumerate(self.regions):
            if region.after == after:
                yield from self.reserve_region(number, region, keep)

    def reserve_region(self, number: int, region: Region, keep: bool) -> Iterator[str]:
        base = self.first_slots[number]
        yield f"slot[{base}] = {region.fixed_bytes};"
        for i, tenants in enumerate(region.slots, start=base + 1):
            yield f"slot[{i}] = 0;"
            for needed in dict.fromkeys(_count(buffer.shape, np.dtype(buffer.dtype).itemsize) for buffer in tenants):
                yield f"slot[{i}] = neo_max(slot[{i}], {needed});"
            yield f"slot[{i}] = neo_add(slot[{i - 1}], neo_align(slot[{i}]));"
        yield f"if (run->reserve(run, {number}, slot[{base + len(region.slots)}], {int(keep)})) return -1;"

    def launch(self, call: Call) -> str:
        kernel, number = call.kernel, self.call_numbers[id(call)]
        if not isinstance(kernel, GpuKernel):
            work = f"{_size(kernel.work(self.target.cpu))}, {int(getattr(kernel, 'one_task_per_thread', False))}"
            name = self.bands[kernel] if isinstance(kernel, Bands) else self.names[kernel]
            return f"run->launch(run, {number}, call_{name}, {self.addresses(call)}, {work})"
        places = f"(const neo_place[]){{{', '.join(map(self.place, call.arguments))}}}, {len(call.arguments)}"
        return f"run->launch_on_gpu(run, {number}, {self.kernel_numbers[kernel]}, {places}, {_size(kernel.groups)})"

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Call(arguments=arguments):
                    shape = arguments[-1].shape
                    guard = "" if all(sizes.lower_bound(extent) > 0 for extent in shape) else f"{_count(shape)} && "
                    yield f"if ({guard}{self.launch(statement)}) return -1;"
                    if statement.operations != 0:
                        total = f"run->operations[{self.call_numbers[id(statement)]}]"
                        yield f"if (run->operations) {total} += {_size(statement.operations)};"
                case Require(left, right, equal, message):
                    a, b = _size(left), _size(right)
                    refuse = f"run->refuse(run, {c_string(message)}, {a}, {b})"
                    yield f"if ({a} {'!=' if equal else '<'} {b}) return {refuse};"
                case ReadSize(symbol, source):
                    value = f"neo_min(*(const int64_t*){self.address(source)}, {sizes.LARGEST})"
                    yield f"size[{symbol.index}] = neo_max({value}, {symbol.least});"
                    yield from self.reserve(symbol)
                case SetSize(symbol, extent, keep):
                    yield f"size[{symbol.index}] = {_size(extent)};"
                    yield from self.reserve(symbol, keep)
                case Fail(message):
                    yield f"return run->refuse(run, {c_string(message)}, 0, 0);"
                case If(condition, then, otherwise):
                    yield f"if (*(const char*){self.address(condition)}) {{"
                    yield from (*self.indented(then), "} else {", *self.indented(otherwise), "}")
                case Loop(counter, count, flag, body):
                    turn = f"size[{counter.index}]"
                    going = f" && *(const char*){self.address(flag)}" if flag else ""
                    yield f"for ({turn} = 0; {turn} < {_size(count)}{going}; {turn}++) {{"
                    yield from (*self.indented(body), "}")

    def indented(self, block: Block) -> Iterator[str]:
        return ("  " + line for line in self.block(block))

    def prepare(self) -> Iterator[str]:
        yield f"static int32_t prepare_{self.name}(neo_run* run) {{"
        if self.prepared.calls:
            yield f"if (run->reserve(run, {len(self.regions)}, {self.prepared.bytes}, 0)) return -1;"
        for call in self.prepared.calls:
            assert not isinstance(call.kernel, Bands)
            yield f"call_{self.names[call.kernel]}({self.addresses(call)}, run->sizes, 0, 1);"
        yield "return 0;\n}"

    def run(self) -> Iterator[str]:
        yield f"static int32_t run_{self.name}(neo_run* run) {{"
        yield "int64_t* size = run->sizes;\nint64_t* slot = run->slots;"
        yield from self.reserve(None)
        checks = self.program.opening_checks()
        yield from self.block([*checks])
        yield f"if ({' && '.join(['1', *(_size(symbol.size) for symbol in self.emptying)])}) {{"
        yield from self.indented(self.program.body[len(checks) :])
        yield "}"
        outputs = [view for _, view in self.program.outputs]
        for i, view in enumerate(outputs):
            yield f"run->outputs[{i}] = (neo_place){self.place(view)};"
        for i, extent in enumerate(extent for view in outputs for extent in view.shape):
            yield f"run->output_shapes[{i}] = {_size(extent)};"
        yield "return 0;\n}"

    def tensor(self, name: str, view: View, squeezed_axes: Iterable[int] = ()) -> str:
        def dimension(extent: Size) -> int:
            if isinstance(extent, int):
                return extent
            return -1 if view.buffer.input_index is None else -1 - next(iter(sizes.symbols(extent))).index

        dtype, shape = view.layout.dtype, _array("const int64_t", map(dimension, view.shape))
        squeezed = sum(1 << axis for axis in squeezed_axes)
        fields = (c_string(name), c_string(dtype), np.dtype(dtype).itemsize, len(view.shape), shape, f"{squeezed}u")
        return f"{{{', '.join(map(str, fields))}}}"

    def record(self, value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'.{name} = {self.record(field)}' for name, field in value.items())}}}"
        if isinstance(value, Sequence):
            return f"{{{_array('const int32_t', map(int, value))}, {len(value)}}}"
        if isinstance(value, View):
            return self.places[value.buffer][1]
        return value.hex() if isinstance(value, float) else str(int(value))

    def table(self, images: Sequence[str], links: Mapping[str, str], exported: bool) -> Iterator[str]:
        program, gpu, strings = self.program, self.target.gpu, "const char* const"
        for i, name in enumerate(images):
            yield f'static _Alignas(64) const unsigned char image{i}[] = {{\n#embed "{name}"\n, 0}};'
        listed = _array(strings, (f"(const char*)image{i}" for i in range(len(images))))
        kernels = f"{_array(strings, map(c_string, self.names.values()))}, {len(self.names)}"
        layers = (", ".join(call.layers)[:_MAX_LAYER_TEXT] for call in program.calls())
        kinds = (dict.fromkeys(filter(None, map(program.operators.get, call.layers))) for call in program.calls())
        minimums = (0 if symbol in self.emptying else symbol.least for symbol in program.symbols)
        outputs = [self.tensor(name, view, program.squeezed_axes.get(name, ())) for name, view in program.outputs]
        fields = {
            "abi_version": "NEO_ABI_VERSION",
            "name": c_string(program.entry.name),
            "level": c_string(self.target.cpu.level),
            **links,
            "traits": f"NEO_TABLE * {program.entry.is_table:d} + NEO_DLR_FOREST * {program.entry.is_dlr_forest:d}",
            "optional_columns": program.entry.optional_columns,
            "seed_size": next((symbol.index for symbol in program.symbols if symbol.name == sizes.SEED), -1),
            "digest": "{NEO_DIGEST}",
            "device": program.device.value,
            "devices_accepted": sum(Device) if gpu and program.device is Device.CPU else program.device.value,
            "gpu": f"{{{listed}, {kernels}, {gpu.threads}}}" if gpu and images else "{0}",
            "target": c_string(self.target.name),
            "features": _array(strings, map(c_string, self.target.cpu.features)),
            "input_count": len(program.inputs),
            "output_count": len(program.outputs),
            "size_count": len(program.symbols),
            "slot_count": self.slot_count,
            "region_count": len(self.regions) + 1,
            "call_count": len(self.call_numbers),
            "inputs": _array("const neo_tensor", (self.tensor(*item) for item in program.inputs.items())),
            "outputs": _array("const neo_tensor", outputs),
            "size_names": _array(strings, (c_string(symbol.name) for symbol in program.symbols)),
            "size_minimums": _array("const int64_t", minimums),
            "call_layers": _array(strings, map(c_string, layers)),
            "call_operators": _array(strings, (c_string(", ".join(names)[:_MAX_LAYER_TEXT]) for names in kinds)),
            "generation": f"&(const neo_generation){self.record(program.generation)}" if program.generation else 0,
            "run": f"run_{self.name}",
        }
        yield (
            "NEO_EXPORT const neo_model neo_compiled_model = {"
            if exported
            else f"static const neo_model entry_{self.name} = {{"
        )
        yield from (f"  .{name} = {value}," for name, value in fields.items())
        yield "};"


def _level_code(drivers: Sequence[_Driver]) -> Iterator[str]:
    first = drivers[0]
    yield "#pragma GCC visibility push(hidden)"
    for kernel, name in first.names.items() if first.program.device is Device.CPU else ():
        yield from _wrapper(kernel, name)
    yield from first.prepare()
    for driver in drivers:
        for bands, name in driver.bands.items():
            yield from driver.band_loop(bands, name)
        yield from driver.run()
    yield "#pragma GCC visibility pop"


def emit_driver(
    levels: Sequence[Level], names: Sequence[Names], weights: Mapping[Buffer, int], images: Sequence[str]
) -> str:
    """The source needs `NEO_DIGEST` defined, as a list of bytes, and the files of GPU `images` beside it."""
    lines = ['#include "driver_support.h"']
    lower = "0"
    for number, level in reversed(list(enumerate(levels))):
        prepared = plan_preparation(level.programs, weights)
        drivers = [
            _Driver(program, program.entry.name + suffix(number), level, names[number], weights, prepared)
            for program in level.programs
        ]
        lines += _level_code(drivers)
        following = "0"
        for driver in reversed(drivers):
            is_first = driver is drivers[0]
            links = {"next": following} | ({"lower": lower, "prepare": f"prepare_{driver.name}"} if is_first else {})
            lines += driver.table(images, links, exported=is_first and number == 0)
            following = f"&entry_{driver.name}"
        lower = following
    return "\n".join([*lines, ""])
