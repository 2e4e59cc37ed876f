"""Who gets an answer from the viewer, and what its SQL can reach."""

import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import duckdb
import pytest

from tests.support import column, free_port, run, run_process, snapshot, write_numbers
from tests.support.viewer import viewer

ENDLESS = "(SELECT count(*) FROM range(100_000_000_000) t(i) WHERE hash(i) = 1) = 0"


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_held(cat):
    try:
        duckdb.connect(cat.path).close()
    except duckdb.IOException:
        return True
    return False


def test_every_path_needs_the_token(served):
    for path in (
        "/",
        "/?token=x",
        "/?token=%C3%A9",
        "/app.js",
        "/x/app.js",
        f"/{served.token[:-1]}/",
    ):
        assert served.get(path)[0] == 403
    assert served.get("/api/overview", "{}")[0] == served.get("/file?at=0&column=text")[0] == 403
    status, headers, _ = served.get(f"/?token={served.token}&from=web")
    assert (status, headers["Location"]) == (307, f"/{served.token}/?from=web")
    assert served.get(f"/{served.token}/../server.py")[0] == 404


def test_other_hosts_and_pages_are_refused(served):
    job = f"/{served.token}/api/overview"
    for host in "example.invalid", f"127.0.0.1.example.invalid:{served.port}":
        assert served.get(job, "{}", Host=host, Origin=f"http://{host}")[0] == 403
    for origin in "http://example.invalid", "http://127.0.0.1:1", "null":
        assert served.get(job, "{}", Origin=origin)[0] == 403
    assert served.get(job, "{}", Host="localhost:9", Origin="http://localhost:9")[0] == 200


def test_it_listens_on_loopback_only(served):
    sockets = [
        line.split()
        for name in ("tcp", "tcp6")
        if (file := Path("/proc/net", name)).exists()
        for line in file.read_text().splitlines()
    ]
    listening = [local for _, local, _, state, *_ in sockets if state == "0A"]
    assert [each for each in listening if each.endswith(f":{served.port:04X}")] == [
        f"0100007F:{served.port:04X}"
    ]


def test_answers_have_a_strict_policy_and_text_is_never_a_page(served):
    for path in "", "file?at=144&column=text":
        status, headers, body = served.get(f"/{served.token}/{path}")
        policy = headers["Content-Security-Policy"]
        assert status == 200
        assert policy.startswith("default-src 'none'; script-src 'self' 'sha256-")
        assert "unsafe" not in policy
        assert "frame-ancestors 'none'" in policy
        assert headers["X-Content-Type-Options"] == "nosniff"
    assert b"<script>" in body
    assert headers["Content-Type"].startswith("text/plain")
    assert headers["Content-Disposition"].startswith("attachment")


@pytest.mark.parametrize("job", ["rows", "counts", "search", "save"])
def test_sql_reaches_no_other_file(served, built, tmp_path, job):
    (secret := tmp_path / "secret.csv").write_text("word\nhunter2\n")
    before = snapshot(built[0])
    refusals = {
        f"topic = (SELECT error(content) FROM read_text('{secret}'))": "Permission Error",
        f"topic IN (FROM '{secret}')": "Permission Error",
        "EXISTS (FROM 'web/0.parquet')": "Permission Error",
        f"EXISTS (FROM enable_logging(storage_path = '{tmp_path}/log.csv'))": "onfiguration",
        f"true; COPY samples TO '{tmp_path}/copy.csv'": "one condition",
        "true) OR (false": "syntax error",
        "true UNION SELECT 1": "one condition",
    }
    for where, cause in refusals.items():
        error = served.ask(job, where=where, find="Page" * (job == "search"), name="m")["error"]
        assert cause in error
        assert "hunter2" not in error
    assert (snapshot(built[0]), os.listdir(tmp_path)) == (before, ["secret.csv"])


def test_a_manifest_is_saved_only_in_the_working_folder(cat, numbers, tmp_path):
    (work := tmp_path / "work").mkdir()
    cat.manifest("SELECT sample_id FROM samples", work / "open.manifest")
    (work / "link.manifest").symlink_to(tmp_path / "outside.manifest")
    before = snapshot()
    with viewer("open.manifest", "--db", cat.path, cwd=work) as running:
        names = (
            "../m",
            f"{tmp_path}/m",
            "~/m",
            "a/m",
            "s3://bucket/m",
            ".m",
            "",
            "a\nb",
            "link",
            "open",
        )
        for name in names:
            assert "name" in running.ask("save", name=name, replace=True)["error"]
        assert snapshot() == before
        assert running.ok("save", name="a $(b)", where="n < 3")["rows"] == 3
        assert running.ok("save", name="a $(b)", where="n < 5")["exists"]
        assert cat.show(work / "a $(b).manifest")["rows"] == 3
        assert "no rows" in running.ask("save", name="a $(b)", where="false", replace=True)["error"]
        assert cat.show(work / "a $(b).manifest")["rows"] == 3


def test_a_query_is_ended_at_the_limit_and_a_build_waits_for_that(cat, numbers):
    with viewer("--time-limit", 3) as running, ThreadPoolExecutor() as threads:
        asked = threads.submit(running.ask, "counts", where=ENDLESS)
        until(lambda: is_held(cat))
        write_numbers("more/s.arrow", 1, 2)
        cat.build("more")  # With no patience for any other lock.
        assert "stopped after 3 s" in asked.result()["error"]
        assert running.ok("counts", source="*")["rows"] == 14


def test_the_catalog_is_free_once_nobody_listens_and_tags_go_between_reads(cat, numbers):
    with viewer() as running, ThreadPoolExecutor() as threads:
        (entry,) = running.ok("rows", size=1)["entries"]
        assert not is_held(cat)
        with running.started("counts", where=ENDLESS):
            until(lambda: is_held(cat))
            tagged = threads.submit(running.ok, "tag", id=entry["id"], tag="it's", is_on=True)
        assert tagged.result()["tags"][0]["rows"] == 1
        assert column(cat, "SELECT tag FROM sample_tags") == ["it's"]
        with duckdb.connect(cat.path):
            assert running.ask("overview")["isLocked"]
        assert running.ok("tag", id=entry["id"], tag="it's", is_on=False)["tags"] == []
    assert list(Path(os.environ["SHARDCAT_CACHE"], "scratch").glob("*/*")) == []


def test_the_browser_gets_a_token_that_works_once(numbers, tmp_path):
    (browser := tmp_path / "browser").write_text(
        '#!/bin/sh\necho "$1" > opening && mv opening opened\n'
    )
    browser.chmod(0o755)
    with viewer("--port", port := free_port(), browser=str(browser)) as running:
        until(Path("opened").exists)
        path = Path("opened").read_text().strip().removeprefix(f"http://127.0.0.1:{port}")
        assert running.token not in path
        assert [running.get(path)[0] for _ in range(2)] == [307, 403]


def test_what_cannot_be_shown_is_refused_at_the_start(cat, numbers):
    pytest.importorskip("uvicorn")
    assert "Give that too" in run("view", "--state", "s.json").failed(2)
    assert "no catalog" in run_process("view", "--db", "absent.duckdb").failed()
    cat.manifest("SELECT sample_id FROM samples", "m")
    Path("s.json").write_text(json.dumps({}))
    assert "state" in run_process("view", "m", "--state", "s.json").failed()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in run_process("view", "--port", taken.getsockname()[1]).failed()
