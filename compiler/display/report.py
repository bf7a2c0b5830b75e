"""`--report`: a job as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from string import Template
from typing import Any

from compiler.artifact.signature import TensorSpec, show_shape
from compiler.display.terminal import show_target, verification_rows
from compiler.request.gates import readings
from compiler.request.job import CompileResult, Job, Outcome
from compiler.request.quantities import show_size
from compiler.system.log import printable
from compiler.version import VERSION

MAX_BARS = 30
_BAR = '<svg aria-hidden="true"><rect height="100%" width="{:.1%}"/></svg>'
_SIZES = {"Source": "Source model", "Artifact": "Artifact, packed", "Weights": "Weights", "Code": "Code and runtime"}


class _Markup(str):
    """HTML of our own. Anything else is escaped on its way into an element."""


def _text(content: object) -> str:
    return content if isinstance(content, _Markup) else html.escape(printable(str(content)))


def _element(tag: str, *content: object, kind: str = "") -> _Markup:
    attribute = f' class="{kind}"' if kind else ""
    return _Markup(f"<{tag}{attribute}>{''.join(map(_text, content))}</{tag}>")


def _table(kind: str, rows: Iterable[Sequence[object]], head: Sequence[str] = ()) -> _Markup:
    lines = [_element("tr", *(_element("th", cell) for cell in head))] if head else []
    lines += [_element("tr", *(_element("td", cell) for cell in row)) for row in rows]
    return _element("table", *lines, kind=kind)


def _chart(kernels: Sequence[Mapping[str, Any]]) -> _Markup:
    """A layer may take several kernels, which share its bar."""
    times: defaultdict[str, float] = defaultdict(float)
    work: defaultdict[str, float] = defaultdict(float)
    for kernel in kernels:
        times[kernel["Layers"]] += kernel["Milliseconds"]
        work[kernel["Layers"]] += kernel["Milliseconds"] * (kernel["GFLOPS"] or 0)
    ranked, total = sorted(times.items(), key=lambda item: -item[1]), sum(times.values()) or 1

    def row(layers: str, bar: str, time: float) -> Sequence[str]:
        return layers, bar, f"{time:.4f}", f"{time / total:.1%}", f"{work[layers] / time:.1f}" if work[layers] else ""

    rows = [row(name, _Markup(_BAR.format(time / (ranked[0][1] or 1))), time) for name, time in ranked[:MAX_BARS]]
    if rest := ranked[MAX_BARS:]:
        rows.append(row(f"{len(rest)} more", "", sum(time for _, time in rest)))
    return _table("chart", rows, ("Layers", "Time", "ms", "Share", "GFLOP/s"))


def _timing(benchmark: Mapping[str, Any] | None, mode: str) -> Iterator[_Markup]:
    if benchmark is None:
        why = "verification was turned off" if mode == "skipped" else "it does not run on the machine that built it"
        yield _element("p", f"The artifact was not timed, since {why}. Use neo-compile bench --profile on the device.")
        return
    shapes = ", ".join(map(show_shape, benchmark["InputShapes"].values()))
    latency = "{MedianMilliseconds:.3g} ms median and {P95Milliseconds:.3g} ms p95, over {Runs} runs on {Threads}"
    threads = "thread" if benchmark["Threads"] == 1 else "threads"
    yield _element("p", f"{latency.format(**benchmark)} {threads}, at {shapes}. Fused layers share a bar.")
    yield _chart(benchmark["Kernels"])


def _sections(job: Job, result: CompileResult, benchmark: Mapping[str, Any] | None) -> Iterator[_Markup]:
    metadata = result.metadata
    facts = {
        "Framework": metadata["Compilation"]["Framework"],
        "Target": show_target(metadata),
        "Precision": metadata["Compilation"]["Precision"].replace("model", "the model's own"),
    }
    yield _table("facts", [*facts.items(), *verification_rows(metadata["Verification"])])
    if gates := readings(job.gates, result):
        yield _element("h2", "Gates")
        yield _element("ul", *(_element("li", gate, kind="failed" if gate.fails else "") for gate in gates))
    yield _element("h2", "Inputs and outputs")
    sides = {"Input": metadata["Model"]["Inputs"], "Output": metadata["Model"]["Outputs"]}
    specs = [(kind, TensorSpec.from_json(tensor)) for kind, side in sides.items() for tensor in side]
    tensors = [(kind, spec.name, spec.dtype, show_shape(spec.shape)) for kind, spec in specs]
    yield _table("tensors", tensors, ("Kind", "Name", "Type", "Shape"))
    yield _element("h2", "Sizes")
    yield _table("facts", [(title, show_size(result.sizes[name])) for name, title in _SIZES.items()])
    yield _element("h2", "Time per layer")
    yield from _timing(benchmark, metadata["Verification"]["Mode"])
    if result.notes:
        yield _element("h2", "Notes")
        yield _element("ul", *(_element("li", note) for note in result.notes))


def render_report(job: Job, outcome: Outcome) -> str:
    if outcome.error:
        status = _element("p", f"Failed. {outcome.error.full_reason}", kind="failed")
    else:
        how = "Taken from the cache" if outcome.unwrap().cached else "Compiled"
        status = _element("p", f"{how} in {outcome.seconds:.1f} s: {job.artifact.name}", kind="completed")
    body = [status, *(_sections(job, outcome.result, outcome.benchmark) if outcome.result else ())]
    page = Template(Path(__file__).with_suffix(".html").read_text())
    return page.substitute(
        title=_text(f"{job.model.name} for {job.target.name}"), body="\n".join(body), version=VERSION
    )
