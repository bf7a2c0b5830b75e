"""A finished batch as a table, JSON, JUnit XML and Markdown."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from compiler.batch.jobs_file import Item
from compiler.request.gates import readings
from compiler.request.job import Job, Outcome
from compiler.request.quantities import show_size
from compiler.system.log import printable

FORMAT_VERSION = 1
_HEAD = ("Model", "Target", "Status", "Verified", "Size", "Latency", "Time", "Artifact or reason")
_SUMMARY_CELL = 300  # GitHub drops a summary of over 1 MiB
# What Markdown, or GitHub after it, could take for markup. An underscore within a word is not.
_MARKUP = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)


def job_json(item: Item, outcome: Outcome) -> dict[str, Any]:
    ended = outcome.error.as_result() if outcome.error else outcome.unwrap().to_json()
    return {"Model": item.model, "Target": item.target, **ended, "Seconds": round(outcome.seconds, 2)}


def _row(item: Item, outcome: Outcome) -> list[str]:
    measures = ["", "", ""]
    if result := outcome.result:
        check = result.metadata["Verification"]
        measures = [
            check["Mode"] + ("" if check["Error"] is None else f" {check['Error']:.1e}"),
            show_size(result.sizes["Artifact"]),
            "" if result.latency_ms is None else f"{result.latency_ms:.3g} ms",
        ]
    if outcome.error:
        status, last = "FAILED", outcome.error.failure_reason
    else:
        status, last = "cached" if outcome.unwrap().cached else "compiled", str(outcome.unwrap().artifact)
    return [item.model, item.target, status, *measures, f"{outcome.seconds:.1f} s", last]


def _unapplied_gates(item: Item, outcome: Outcome) -> str:
    """Why a job that completed cannot be said to have passed its gates. Empty if it did."""
    if outcome.error or not isinstance(item.job, Job):
        return ""
    return " ".join(str(gate) for gate in readings(item.job.gates, outcome.unwrap()) if gate.value is None)


def _markdown_text(text: str) -> str:
    text = printable(text)
    text = text if len(text) <= _SUMMARY_CELL else f"{text[:_SUMMARY_CELL]}..."
    return _MARKUP.sub(r"\\\g<0>", html.escape(text, quote=False))


@dataclass(frozen=True)
class Results:
    name: str
    jobs: Sequence[tuple[Item, Outcome]]

    @property
    def statuses(self) -> list[int]:
        """Of the jobs that failed."""
        return [outcome.error.exit_status for _, outcome in self.jobs if outcome.error]

    @property
    def headline(self) -> str:
        return f"{len(self.jobs) - len(self.statuses)} completed, {len(self.statuses)} failed"

    def table(self) -> list[Sequence[str]]:
        return [_HEAD, *(_row(*job) for job in self.jobs)]

    def to_json(self) -> dict[str, Any]:
        failed = len(self.statuses)
        counts = {"Completed": len(self.jobs) - failed, "Failed": failed}
        return {"FormatVersion": FORMAT_VERSION, **counts, "Jobs": [job_json(*job) for job in self.jobs]}

    def markdown(self) -> str:
        head, *rows = ([_markdown_text(cell) for cell in row] for row in self.table())
        for row in rows:
            row[2] = "**FAILED**" if row[2] == "FAILED" else row[2]
        lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
        return "\n".join(["", f"### neo-compile: {self.headline}", "", *lines, "", ""])

    def junit(self) -> bytes:
        """A fault of ours or of the surroundings is an error; any other is a failure.

        A job that completed with a gate that could not be applied is skipped.
        """
        errors = self.statuses.count(1)
        totals = {"tests": len(self.jobs), "failures": len(self.statuses) - errors, "errors": errors}
        totals["skipped"] = sum(bool(_unapplied_gates(*job)) for job in self.jobs)
        seconds = sum(outcome.seconds for _, outcome in self.jobs)
        counts = {key: str(count) for key, count in totals.items()} | {"time": f"{seconds:.3f}"}
        root = ElementTree.Element("testsuites", counts, name="neo-compile")
        suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(self.name))
        for item, outcome in self.jobs:
            names = {"classname": printable(item.model), "name": printable(f"{item.model} for {item.target or '?'}")}
            case = ElementTree.SubElement(suite, "testcase", names, time=f"{outcome.seconds:.3f}")
            if error := outcome.error:
                about = {"type": error.category or "ServerError", "message": printable(error.failure_reason)}
                kind = "error" if error.exit_status == 1 else "failure"
                ElementTree.SubElement(case, kind, about).text = printable(error.full_reason)
            else:
                if unapplied := _unapplied_gates(item, outcome):
                    ElementTree.SubElement(case, "skipped", message=unapplied)
                ElementTree.SubElement(case, "system-out").text = printable(str(outcome.unwrap().artifact))
        ElementTree.indent(root)
        return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"
