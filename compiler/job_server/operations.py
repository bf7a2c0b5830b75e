"""SageMaker's five operations. Their parameters have been checked against its description."""

from __future__ import annotations

import asyncio
import base64
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from compiler.errors import InputError
from compiler.job_server.admission import admitted_options
from compiler.job_server.failures import invalid
from compiler.job_server.runner import Runner
from compiler.job_server.settings import Settings
from compiler.job_server.store import SORT_COLUMNS, Record, Store
from compiler.request.neo_request import ECHOED, Request

Fields = dict[str, Any]
_LIST_DEFAULTS: Fields = {"MaxResults": 10, "SortBy": "CreationTime", "SortOrder": "Ascending"}


def _common(record: Record) -> Fields:
    times = {"CompilationStartTime": record.started, "CompilationEndTime": record.ended}
    return {
        "CompilationJobName": record.name,
        "CompilationJobArn": record.arn,
        "CompilationJobStatus": record.status,
        "CreationTime": record.created,
        "LastModifiedTime": record.modified,
        **{name: time for name, time in times.items() if time is not None},
    }


def _summary(record: Record) -> Fields:
    output = json.loads(record.request)["OutputConfig"]
    target = {f"CompilationTargetPlatform{name}": value for name, value in output.get("TargetPlatform", {}).items()}
    return _common(record) | (target or {"CompilationTargetDevice": output["TargetDevice"]})


def _token(record: Record, query: Mapping[str, Any]) -> str:
    """It holds the last job's place in the order, so that no job is skipped when others come and go."""
    place = [query["SortBy"], query["SortOrder"], getattr(record, SORT_COLUMNS[query["SortBy"]]), record.number]
    return base64.urlsafe_b64encode(json.dumps(place).encode()).decode()


def _after(query: Mapping[str, Any]) -> tuple[Any, int] | None:
    if not query.get("NextToken"):
        return None
    try:
        place = json.loads(base64.urlsafe_b64decode(query["NextToken"]))
    except (ValueError, RecursionError):
        place = None
    match place:
        case [by, order, str() | float() as key, int(number)] if [by, order] == [query["SortBy"], query["SortOrder"]]:
            if str(key).isascii() and 0 < number < 2**63:
                return key, number
    raise invalid("NextToken did not come from this server, or belongs to another order of the list.")


class Operations:
    """Changes wait for the disk, so they leave the event loop."""

    def __init__(self, store: Store, runner: Runner, settings: Settings) -> None:
        self._store = store
        self._runner = runner
        self._settings = settings
        self.by_name: dict[str, Callable[[Fields, str | None], Awaitable[Fields]]] = {
            "CreateCompilationJob": self._create,
            "DescribeCompilationJob": self._describe,
            "ListCompilationJobs": self._list,
            "StopCompilationJob": self._stop,
            "DeleteCompilationJob": self._delete,
        }

    async def _create(self, given: Fields, region: str | None) -> Fields:
        text = json.dumps(given)
        try:
            request = Request(text)
            admitted_options(request, self._settings)
        except InputError as error:
            raise invalid(error.message) from None
        arn = request.arn(region)
        await asyncio.to_thread(self._runner.submit, given["CompilationJobName"], arn, text)
        return {"CompilationJobArn": arn}

    async def _describe(self, given: Fields, _: str | None) -> Fields:
        record = self._store.find(given["CompilationJobName"])
        image = self._settings.inference_image
        return {
            **{name: value for name, value in json.loads(record.request).items() if name in ECHOED},
            **({"InferenceImage": image} if image else {}),
            "FailureReason": "",
            "ModelArtifacts": {"S3ModelArtifacts": ""},
            **json.loads(record.ending or "{}"),
            **_common(record),
        }

    async def _list(self, given: Fields, _: str | None) -> Fields:
        query = _LIST_DEFAULTS | given
        count = query["MaxResults"]
        records = self._store.page(query, _after(query), count + 1)
        more = {"NextToken": _token(records[count - 1], query)} if records[count:] else {}
        return {"CompilationJobSummaries": list(map(_summary, records[:count])), **more}

    async def _stop(self, given: Fields, _: str | None) -> Fields:
        await asyncio.to_thread(self._runner.stop, given["CompilationJobName"])
        return {}

    async def _delete(self, given: Fields, _: str | None) -> Fields:
        await asyncio.to_thread(self._store.delete, given["CompilationJobName"])
        return {}
