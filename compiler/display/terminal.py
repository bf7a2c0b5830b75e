"""What a person sees: live stages and colour on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import json
import shlex
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TextIO, cast

from rich.cells import cell_len
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.text import Text

from compiler.artifact.metadata import Metadata, Verification
from compiler.artifact.signature import TensorSpec, show_shape
from compiler.errors import CompileError
from compiler.request.job import STAGES, CompileResult, Listener
from compiler.request.quantities import show_size
from compiler.system import log
from compiler.system.log import printable, say

Row = Sequence[str]
_CLASSES_SHOWN = 20


def show_rows(rows: Sequence[Row], file: TextIO) -> None:
    """Aligned columns, the first in bold. Lines never wrap, so that they can be copied."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [
        max((cell_len(row[i]) for row in rows if i < len(row) - 1), default=0) for i in range(max(map(len, rows)))
    ]
    console = log.console(file)
    for row in rows:
        label, *rest = [
            cell + " " * (width + 2 - cell_len(cell)) for cell, width in zip(row[:-1], widths, strict=False)
        ] + [row[-1]]
        console.print(Text.assemble((label, "bold cyan"), *rest))


def show_error(error: CompileError, debug: bool) -> None:
    log.fail(error.full_reason, error.details if debug else "", error.as_result())


class _PlainStages:
    def __init__(self) -> None:
        self.stage = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self.stage:
            self.stage = stage
            say(f"[{STAGES.index(stage) + 1}/{len(STAGES)}] {stage}", event="stage", stage=stage)


class _LiveStages:
    def __init__(self, progress: Progress) -> None:
        self.progress, self.stage, self.since = progress, "", 0.0
        self.task: TaskID | None = None

    def finish(self) -> None:
        if self.task is not None:
            self.progress.remove_task(self.task)
            self.progress.print(f"[green]✓[/] {self.stage:<9} [dim]{time.monotonic() - self.since:5.1f} s")

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self.stage or self.task is None:
            self.finish()
            self.stage, self.since = stage, time.monotonic()
            self.task = self.progress.add_task(stage, total=None, count="")
        if total:
            self.progress.update(self.task, completed=done, total=total, count=f"{done}/{total}")


@contextmanager
def stages() -> Iterator[Listener]:
    console = log.console(sys.stderr)
    if log.as_json or not console.is_interactive or not console.encoding.startswith("utf"):
        yield _PlainStages()
        return
    columns = (SpinnerColumn(), TextColumn("{task.description:<9}"), BarColumn(24), TextColumn("{task.fields[count]}"))
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        yield (live := _LiveStages(progress))
        live.finish()


def _tensor_rows(signature: Mapping[str, Any]) -> Iterator[Row]:
    width = max(cell_len(printable(spec["name"])) for kind in ("Inputs", "Outputs") for spec in signature[kind])
    for kind in ("Input", "Output"):
        for spec in signature[kind + "s"]:
            name = printable(spec["name"])
            form = f"{spec['dtype']} {show_shape(TensorSpec.from_json(spec).shape)}" if "shape" in spec else ""
            yield kind, f"{name}{' ' * (width - cell_len(name))}  {form}".rstrip()
    classes = next((spec["classes"] for spec in signature["Outputs"] if "classes" in spec), None)
    if classes:
        more = f" and {len(classes) - _CLASSES_SHOWN} more" * (len(classes) > _CLASSES_SHOWN)
        yield "Classes", ", ".join(map(repr, classes[:_CLASSES_SHOWN])) + more


def show_verification(record: Verification) -> str:
    if record["Mode"] == "skipped":
        return "skipped: the artifact was not checked"
    ties = f", {record['NearTies']} near-ties excused" if record["NearTies"] else ""
    cases = f"{record['Samples']} {'case' if record['Samples'] == 1 else 'cases'}"
    if record.get("HardCases"):
        cases += f" and {record['HardCases']} of hard values"
    if "Divergence" in record:
        found = f"mean divergence {record['Divergence']:.2g} (bound {record['Tolerance']})"
        return f"{found} from {record['Reference']} in float32; {record['Mode']}, {cases}"
    if outputs := record.get("Quantisation"):
        gaps = ", ".join("{Difference:g} (of {Allowed:g} allowed)".format(**output) for output in outputs)
        lead = f"error {record['Float32Error']:.2g} against float32" if "Float32Error" in record else "quantised"
        return f"{lead}, and differs by {gaps} from {record['Reference']}; {record['Mode']}, {cases}"
    return (
        f"error {record['Error']:.1e} (tolerance {record['Tolerance']:.0e}) against {record['Reference']}; "
        f"{record['Mode']}, {cases}{ties}"
    )


def verification_rows(record: Verification) -> Iterator[Row]:
    yield "Verification", show_verification(record)
    if "Levels" in record:
        yield "Levels", ", ".join(f"{level} ({mode})" for level, mode in record["Levels"].items())
    if "Answers" in record:
        yield "Answers", "{Changed} of {Total} differ from float32's, in output {Output!r}".format(**record["Answers"])
    yield from (("Unchecked", sentence) for sentence in record.get("Unchecked", ()))


def show_target(metadata: Metadata) -> str:
    needs = metadata["Requirements"]
    levels = list(needs.get("Levels", ()))
    vectors = f"levels {', '.join(levels)}" if levels[1:] else needs["VectorInstructions"]
    engine = {"gpu": "CUDA", "opencl": "OpenCL"}.get(needs["TargetDeviceType"], vectors)
    return f"{needs['TargetDevice']} ({needs['System']} {needs['Architecture']}, {engine.replace('none', 'scalar')})"


def _artifact_rows(metadata: Metadata) -> Iterator[Row]:
    yield "Target", show_target(metadata)
    yield from _tensor_rows(metadata["Model"])
    yield from verification_rows(metadata["Verification"])


def show_summary(result: CompileResult) -> None:
    sizes = {name: show_size(count) for name, count in result.sizes.items()}
    rows = [*_artifact_rows(result.metadata)]
    rows.append(("Size", "{Artifact} packed ({Weights} of weights, {Code} of code), from {Source}".format(**sizes)))
    if result.latency_ms is not None:
        free = any(-1 in spec["shape"] for spec in result.metadata["Model"]["Inputs"])
        at = f", at {', '.join(map(show_shape, result.latency_shapes))}" if free else ""
        rows.append(("Latency", f"{result.latency_ms:.3g} ms on this machine{at}"))
    how = "Taken from the cache" if result.cached else "Compiled"
    say(f"{how} in {result.seconds:.1f} s", "success", "completed", result=result.to_json())
    if not log.as_json:
        show_rows([*rows, *(("Note", note) for note in result.notes)], sys.stderr)


def show_description(description: Mapping[str, Any]) -> None:
    if description["Kind"] == "artifact":
        rows = [
            ("Artifact", f"from {description['Compilation']['Framework']}"),
            *_artifact_rows(cast(Metadata, description)),
        ]
    else:
        rows = [("Framework", description["Framework"]), *_tensor_rows(description)]
        rows += [("Problem", description["Problem"])] if description["Problem"] else []
    if "Generation" in description:
        defaults = json.dumps(description["Generation"]["Defaults"])
        show_rows([*rows, ("Generates", f"text, by default with {defaults}")], sys.stdout)
        return
    config = json.dumps(description["DataInputConfig"], ensure_ascii=False)
    config = config if config.isprintable() else json.dumps(description["DataInputConfig"])
    show_rows([*rows, ("Config", f"--input-shape {shlex.quote(config)}")], sys.stdout)


def _latency(figures: Mapping[str, Any]) -> str:
    form = "{MedianMilliseconds:.3g} ms median, {FastestMilliseconds:.3g} ms fastest, {P95Milliseconds:.3g} ms p95"
    return f"{form.format(**figures)}, over {figures['Runs']} runs"


def _rival_rows(rival: Mapping[str, Any]) -> Iterator[Row]:
    ratios, difference = rival["SpeedupByRound"], rival["Difference"]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} alternating rounds"
    yield "Against", f"{rival['Name']}: {_latency(rival)}"
    yield "Speed", f"{rival['Speedup']:.2f} times that of the framework ({spread})"
    yield "Outputs", "differ, as in a label or a NaN" if difference is None else f"differ by {difference:.1e}"


def show_benchmark(report: Mapping[str, Any]) -> None:
    rows: list[Row] = [("Input", f"{name} {shape}") for name, shape in report["InputShapes"].items()]
    rows += [("CPU level", report["CpuLevel"])] if report["CpuLevel"] else []
    rows += [("Threads", str(report["Threads"])), ("Latency", _latency(report))]
    if "NewTokens" in report:
        rows.append(("Speed", "{TokensPerSecond:g} tokens a second, for {NewTokens} new tokens".format(**report)))
    rows += _rival_rows(report["Against"]) if "Against" in report else ()
    if "Kernels" in report:
        rows.append(("Kernels", f"{'ms':>9}  {'share':>6}  {'GFLOP/s':>7}  source layers"))
    for kernel in sorted(report.get("Kernels", []), key=lambda kernel: -kernel["Milliseconds"]):
        rate = f"{kernel['GFLOPS']:.1f}" if kernel["GFLOPS"] else "-"
        rows.append(("", f"{kernel['Milliseconds']:9.4f}  {kernel['Share']:6.1%}  {rate:>7}  {kernel['Layers']}"))
    show_rows(rows, sys.stdout)


def show_targets(targets: Sequence[Mapping[str, Any]]) -> None:
    def row(target: Mapping[str, Any]) -> Row:
        accelerator = f"; {target['Accelerator']}" if target["Accelerator"] else ""
        cpu = f"{target['System']}, {target['VectorInstructions'].replace('none', 'scalar')}"
        cpu += " and up" * (len(target["Levels"]) > 1)
        return target["Name"], cpu, f"{target['Description']}{accelerator}. Tested: {target['Tested']}."

    show_rows([("TARGET", "CPU", "DEVICE"), *map(row, targets)], sys.stdout)
    say("Check any artifact on its device with its `self_test` program.")
