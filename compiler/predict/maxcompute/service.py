"""A connection to one table. PyODPS's own retries are off, so that ours alone decide how long a failure lasts."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import odps
import pyarrow as pa
import requests
import urllib3
from odps.accounts import CloudAccount, StsAccount
from odps.apis import storage_api

from compiler.errors import InputError
from compiler.predict.maxcompute.account import find_account
from compiler.predict.places import Partition, TableUri, show_partition
from compiler.predict.tables import with_retries
from compiler.system.stopping import Deadline, pause

Result = TypeVar("Result")

ATTEMPTS = 10  # over about a minute, since throttling takes a while to pass
WAIT_SECONDS = 900  # for a session, a statement or a commit
SILENCE_SECONDS = 60
Status = storage_api.SessionStatus
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_BROKEN = (OSError, EOFError, requests.RequestException, urllib3.exceptions.HTTPError, pa.ArrowInvalid)


class Service:
    """It is made in each process that needs it, so credentials never travel to a worker."""

    def __init__(self, uri: TableUri) -> None:
        self.uri = uri
        self._account = find_account()
        odps.options.retry_times = 0
        odps.options.connect_timeout = odps.options.read_timeout = SILENCE_SECONDS
        odps.options.skipped_survey_regexes = [re.compile("")]  # it would report which of its functions we call
        odps.options.use_legacy_logview = True  # with `logview_host`, this saves two requests that we have no use for
        access_id, secret, token = self._account.keys
        self.entry = odps.ODPS(
            account=StsAccount(access_id, secret, token) if token else CloudAccount(access_id, secret),
            project=uri.project,
            endpoint=self._account.endpoint,
            tunnel_endpoint=self._account.tunnel_endpoint,
            logview_host=self._account.endpoint,
            overwrite_global=False,
        )

    @property
    def table(self) -> Any:
        return self.entry.get_table(self.uri.table, schema=self.uri.schema)

    @cached_property
    def storage(self) -> Any:
        return storage_api.StorageApiArrowClient(self.entry, self.table, write_timeout=SILENCE_SECONDS)

    @contextmanager
    def failures(self, verb: str) -> Iterator[None]:
        """One that may pass becomes an OSError. The cause is dropped, since --debug would show its text."""
        try:
            yield
        except (odps.errors.BaseODPSError, *_BROKEN) as error:
            said = self._account.without_secrets(" ".join(str(error).split()))[:400].rstrip(".")
            status = getattr(error, "status_code", None)
            if isinstance(error, _BROKEN) or status in _PASSING_STATUSES:
                raise OSError(f"{said or type(error).__name__}.") from None
            raise InputError(f"MaxCompute refused to {verb} {self.uri}: {said}.") from None

    def call(self, verb: str, action: Callable[[], Result]) -> Result:
        def attempt() -> Result:
            with self.failures(verb):
                return action()

        return with_retries(str(self.uri), attempt, verb, ATTEMPTS)

    def wait_until(self, verb: str, is_ready: Callable[[], bool]) -> None:
        deadline = Deadline(WAIT_SECONDS)
        while not self.call(verb, is_ready):
            if deadline.spent > deadline.seconds:
                raise InputError(f"MaxCompute was not ready to {verb} {self.uri} after {WAIT_SECONDS} s.")
            pause(min(0.05 + deadline.spent / 4, 5))

    def exists(self) -> bool:
        return self.call("read", lambda: self.entry.exist_table(self.uri.table, schema=self.uri.schema))

    def partition_columns(self) -> list[str]:
        return self.call("read", lambda: [column.name.lower() for column in self.table.table_schema.partitions or ()])

    def has_partition(self, partition: Partition) -> bool:
        """It may give only the first levels."""
        return self.call("read", lambda: self.table.exist_partitions(odps.types.PartitionSpec(dict(partition))))

    def read_session(self, session: str) -> Any:
        """Asking for it extends its life."""
        return self.storage.get_read_session(storage_api.SessionRequest(session, refresh=True))

    def open_read_session(self, columns: list[str], partition_columns: list[str]) -> Any:
        request = storage_api.TableBatchScanRequest(
            required_data_columns=columns,
            required_partition_columns=partition_columns,
            required_partitions=list(map(show_partition, self.uri.partitions)),
            split_options=storage_api.SplitOptions.get_default_options(storage_api.SplitOptions.SplitMode.ROW_OFFSET),
        )
        session = self.call("read", lambda: self.storage.create_read_session(request))

        def is_ready() -> bool:
            nonlocal session
            if session.session_status is Status.INIT:
                session = self.storage.get_read_session(storage_api.SessionRequest(session.session_id))
            return session.session_status is not Status.INIT

        self.wait_until("read", is_ready)
        if session.session_status is not Status.NORMAL:
            raise InputError(f"MaxCompute could not open {self.uri}: its session is {session.session_status.value}.")
        return session
