"""`predict` with MaxCompute's tables, through the real PyODPS and a small server of ours."""

import datetime
import decimal
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from compiler.predict import tables
from compiler.predict.scorer import Scorer
from compiler.system import retries
from graphs import Net
from maxcompute_server import ACCESS_ID, SECRET, Table, maxcompute
from predictions import assert_scores, forest, network, people, predicted, refused, run, save

FRAME = people(9000)  # five parts
COLUMNS = {"id": "bigint", "age": "bigint", "income": "double", "score": "double", "debt_ratio": "double"}
PEOPLE, SCORES = "odps://shop/tables/people", "odps://shop/tables/scores/dt=1"


def stored(frame):
    rows = pa.Table.from_pandas(frame, preserve_index=False).rename_columns(list(COLUMNS))
    return rows.append_column("address", pa.repeat("not needed", len(frame)))


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
    with maxcompute() as running:
        lines = ["project_name=other", f"access_id={ACCESS_ID}", f"access_key = {SECRET}", "# tunnel_endpoint=x"]
        config = tmp_path / "odps_config.ini"
        config.write_text("\r\n".join([*lines, f"end_point=http://{running.address}"]), "utf-8-sig")
        monkeypatch.setenv("ODPS_CONFIG_FILE_PATH", str(config))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PYODPS_DIR", str(tmp_path / "pyodps"))
        partitions = {"dt=1": stored(FRAME[:5000]), "dt=2": stored(FRAME[5000:]), "dt=3": stored(people(7, seed=3))}
        running.tables["people"] = Table(COLUMNS | {"address": "string"}, ["dt"], partitions)
        yield running


def score(*options, out=SCORES):
    return run(forest(), f"{PEOPLE}/dt=1&dt=2", "--keep=id", *options, "--debug", out=out)


def assert_all_scored(done, rows):
    assert done.exit_code == 0, done.stderr
    assert_scores(rows().sort_by("id"), FRAME)


def test_workers_share_a_session_and_one_commit_shows_their_blocks(service):
    assert_all_scored(score("--keep=dt", "--workers=2"), lambda: service.rows("scores", "dt=1"))
    assert service.tables["scores"].columns == {"id": "bigint", "input_dt": "string", "output": "float"}
    assert service.rows("scores", "dt=1").sort_by("id")["input_dt"].to_pylist() == ["1"] * 5000 + ["2"] * 4000
    (session,) = {call["session_id"] for call in service.calls["read"]}
    asked = service.sessions[session]["asked"]
    assert (asked["RequiredDataColumns"], asked["RequiredPartitionColumns"]) == (list(COLUMNS), ["dt"])
    ranges = sorted((int(call["row_index"]), int(call["row_count"])) for call in service.calls["read"][1:])
    assert ranges == [(0, 6144), (6144, 2856)] and len(service.calls["commit"]) == 1


def test_on_a_cluster(service, dask):
    address = dask.scheduler()
    dask.worker(2)
    assert_all_scored(score("--scheduler", address, "--workers=2"), lambda: service.rows("scores", "dt=1"))


def test_rows_are_never_replaced_unless_that_is_asked(service):
    old = pa.table({"id": [1], "output": [2.0], "remark": ["old"]})
    columns = {"id": "bigint", "output": "double", "remark": "string"}
    service.tables["scores"] = Table(columns, ["dt"], {"dt=1": old, "dt=2": old})
    assert "already holds 1 rows. Give --overwrite" in score().stderr and not service.calls["write"]
    assert_all_scored(score("--overwrite"), lambda: service.rows("scores", "dt=1"))
    assert service.rows("scores", "dt=2") == old and service.rows("scores", "dt=1")["remark"].null_count == 9000
    assert score(out="odps://shop/tables/scores/dt=3").exit_code == 0
    writes = [it["asked"]["Overwrite"] for it in service.sessions.values() if "rows" not in it]
    assert writes == [True, False]

    assert "is also an input" in score("--overwrite", out=f"{PEOPLE}/dt=2").stderr
    assert "must name the partition columns, 'dt'" in score(out="odps://shop/tables/scores").stderr
    assert (
        "'age', which in odps://shop/tables/scores/dt=9 does not exist"
        in score("--keep=age", out=SCORES[:-1] + "9").stderr
    )
    service.tables["scores"].columns["id"] = "int"
    assert "BIGINT column 'id'" in score("--overwrite").stderr


def test_dropped_connections_and_throttling(service):
    service.faults["read"] += [None, "cut", 429, "drop", "cut", 503, 429]
    service.faults["write"] += ["drop", 429, None, "lose"]
    service.faults["commit"] += [429, "lose"]
    for route in ("metadata", "open", "session", "statement"):
        service.faults[route] += [429, "drop"]
    assert_all_scored(score(), lambda: service.rows("scores", "dt=1"))
    starts = [int(call["row_index"]) for call in service.calls["read"]]
    assert starts == sorted(starts) and len(set(starts)) == 3
    assert [call["attempt_number"] for call in service.calls["write"]][:5] == ["0", "1", "2", "0", "1"]


def test_endless_throttling_ends(service, monkeypatch):
    service.faults["read"] += [None, *[429] * 99]
    assert "from row 1, after 10 attempts: FlowExceeded" in score().stderr
    monkeypatch.setattr(tables, "PATIENCE_SECONDS", 0)
    assert "after 1 attempts" in score().stderr and not service.calls["commit"]


def test_a_failed_commit_shows_no_row(service):
    service.commits_fail = True
    assert (done := score()).exit_code == 3 and "failed" in done.stderr and "CRITICAL" in done.stderr
    assert service.rows("scores", "dt=1") is None
    service.commits_fail = False
    assert_all_scored(score(), lambda: service.rows("scores", "dt=1"))


def test_a_slow_run_keeps_its_session_alive(service, monkeypatch):
    real = Scorer.score

    def slowly(*arguments):
        for session in service.sessions.values():
            session["expires"] -= 2000  # of its hour
        return real(*arguments)

    monkeypatch.setattr(Scorer, "score", slowly)
    monkeypatch.setattr("compiler.predict.maxcompute.reading.REFRESH_SECONDS", 0)
    assert_scores(predicted(forest(), f"{PEOPLE}/dt=1", "--keep=id"), FRAME[:5000])


@pytest.mark.parametrize("expires", [False, True])
def test_a_run_resumes_only_in_its_own_session(service, expires, tmp_path):
    service.faults["read"] += [None, "cut", 403]
    out = tmp_path / "out"
    assert "MaxCompute refused to read" in score(out=out).stderr
    if expires:
        next(iter(service.sessions.values()))["expires"] = time.time() - 1
    done = score(out=out)
    assert ("read session has expired" if expires else "Resuming, with") in done.stderr
    assert_all_scored(done, lambda: pq.read_table(out))
    assert "Already finished" in score(out=out).stderr
    service.tables["people"].modified += 1
    assert "finished result of other inputs" in score(out=out).stderr


def test_a_session_that_expires_during_the_run(service, monkeypatch):
    real = Scorer.score

    def expiring(*arguments):
        next(iter(service.sessions.values()))["expires"] = 0
        return real(*arguments)

    monkeypatch.setattr(Scorer, "score", expiring)
    service.faults["read"] += [None, "cut"]
    assert "is EXPIRED. Another may give the rows in another order" in score().stderr and not service.calls["commit"]


def test_types_follow_the_rules_for_parquet(service, tmp_path):
    columns = {
        "x": ("array<decimal(9,0)>", pa.array([[1, 2], [3, None], None], pa.list_(pa.decimal128(9, 0)))),
        "tags": ("map<string,bigint>", pa.array([{"a": 1}, {}, None], pa.map_(pa.string(), pa.int64()))),
        "price": ("decimal(10,2)", pa.array([decimal.Decimal("1.25"), None, 3], pa.decimal128(10, 2))),
        "seen": ("datetime", pa.array([datetime.datetime(2026, 1, 2), None, None], pa.timestamp("ms"))),
        "owner": ("struct<`name`:string>", pa.array([{"name": "é"}, None, {"name": None}])),
        "flag": ("boolean", pa.array([True, None, False])),
    }
    rows = pa.table({name: cells for name, (_, cells) in columns.items()})
    service.tables["typed"] = Table({name: kind for name, (kind, _) in columns.items()}, [], {"": rows})
    net = Net()
    model = network(net.model(net.Mul(net.input("rows", 2, name="x"), np.float32(2), name="Dense/out")))
    keep = [f"--keep={name}" for name in columns]
    expected = predicted(model, save(tmp_path / "typed.parquet", rows), *keep, "--map=x=x")

    done = run(model, "odps://shop/tables/typed", *keep, "--map=x=x", out="odps://shop/schemas/raw/tables/result")
    assert done.exit_code == 0 and "'Dense/out:0' is named 'dense_out_0'" in done.stderr, done.stderr
    assert service.tables["result"].columns == service.tables["typed"].columns | {"dense_out_0": "array<float>"}
    np.testing.assert_equal(*(list(it.to_pydict().values()) for it in (service.rows("result"), expected)))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("odps://shop/people", "is not a MaxCompute table"),
        (f"{PEOPLE}/dt=1');drop", "is not a partition"),
        (f"{PEOPLE}/dt=1&dt=1", "twice"),
        (f"{PEOPLE}/dt=4", "has no partition dt=4"),
        (f"{PEOPLE}/day=1", "whose partition columns are 'dt'"),
        ("odps://shop/tables/peple", "has no table peple"),
    ],
)
def test_a_wrong_name(service, table, cause):
    assert cause in refused(forest(), table)


def test_credentials_come_from_the_environment_first_and_are_never_shown(service, monkeypatch):
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_ID", "another-id")
    monkeypatch.setenv("ALIBABA_CLOUD_ACCESS_KEY_SECRET", "another-secret")
    done = score()
    assert done.exit_code == 3 and "The signature ODPS ***" in done.stderr and "another-" not in done.stderr
    monkeypatch.setenv("ODPS_CONFIG_FILE_PATH", "/dev/null")
    assert "Set ODPS_ENDPOINT" in score().stderr
