"""--max-error, --max-size and --max-latency: limits on a finished artifact."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from compiler.artifact.metadata import Verification
from compiler.errors import GateError
from compiler.request.defaults import DEFAULT_MAX_ERROR
from compiler.request.job import CompileResult, Gates

_CHANCE_CHANGES = 2  # so many answers may be near-ties, however few the samples


@dataclass(frozen=True)
class Reading:
    what: str
    value: float | None  # None where this machine cannot measure it
    limit: float
    form: str
    advice: str = ""  # should it fail

    @property
    def fails(self) -> bool:
        return self.value is not None and self.value > self.limit

    def __str__(self) -> str:
        option = f"--max-{self.what}" if self.what in ("size", "latency") else "--max-error"
        if self.value is None:
            return f"{option} was not applied, since the artifact does not run on this machine."
        value, limit = map(self.form.format, (self.value, self.limit))
        return f"The {self.what} is {value}, {'over' if self.fails else 'within'} the limit of {limit} ({option})."


def _precision_readings(limit: float | None, record: Verification) -> Iterator[Reading]:
    """Reduced precision is bounded even where no gate is set."""
    advice = "Keep the model in float32, give more or better samples, or raise the limit."
    answers = record.get("Answers")
    if answers:
        advice = f"{answers['Changed']} of {answers['Total']} answers changed. {advice}"
    yield Reading("error", record["Float32Error"], DEFAULT_MAX_ERROR if limit is None else limit, "{:.3g}", advice)
    if answers and answers["Bounded"] and answers["Changed"] > _CHANCE_CHANGES:
        share = answers["Changed"] / answers["Total"]
        yield Reading("share of changed answers", share, max(limit or 0, DEFAULT_MAX_ERROR), "{:.1%}", advice)


def readings(gates: Gates, result: CompileResult) -> list[Reading]:
    """One for each gate that applies."""
    record = result.metadata["Verification"]
    reduced = "Float32Error" in record
    measured = (
        ("error", record["Error"], None if reduced else gates.error, "{:.3g}"),
        ("size", result.sizes["Artifact"], gates.size, "{:,} bytes"),
        ("latency", result.latency_ms, gates.latency_ms, "{:.4g} ms"),
    )
    found = [Reading(what, value, limit, form) for what, value, limit, form in measured if limit is not None]
    return [*_precision_readings(gates.error, record), *found] if reduced else found


def enforce(gates: Gates, result: CompileResult) -> list[str]:
    """Raises GateError, or returns notes on the gates that could not be applied."""
    found = readings(gates, result)
    failed = [reading for reading in found if reading.fails]
    if failed:
        advice = dict.fromkeys(reading.advice for reading in failed if reading.advice)
        error = GateError(" ".join([*map(str, failed), *advice, "No artifact was written."]))
        error.stage = "gates"
        raise error
    return [str(reading) for reading in found if reading.value is None]
