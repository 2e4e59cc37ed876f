"""Run a job in a process of its own, which is ended at the time limit or when nobody listens."""

import json
import multiprocessing.forkserver
import os
import shutil
import signal
import tempfile
from collections.abc import AsyncGenerator
from multiprocessing.connection import Connection
from typing import get_type_hints

import anyio
import msgspec

from catalog.db import spill
from catalog.db.locks import LockedError
from catalog.view.session import Message, Session
from loaders.errors import ShardcatError, UsageError

_PROCESSES = multiprocessing.get_context("forkserver")
_END = b'{"done": true}\n'


def prepare() -> None:
    """Start the process that children are forked from. It does their imports, once."""
    _PROCESSES.set_forkserver_preload(["catalog.cli", "catalog.view.jobs", __name__])
    multiprocessing.forkserver.ensure_running()


async def run(session: Session, job: str, request: bytes) -> AsyncGenerator[bytes]:
    """Its messages as lines of JSON. The last has `done`, and any `error`."""
    receiving, sending = _PROCESSES.Pipe(duplex=False)
    child = _PROCESSES.Process(target=_work, args=(session, job, request, sending), daemon=True)
    with receiving:
        with sending:
            child.start()
        try:
            line = b""
            while line != _END:
                await anyio.wait_readable(receiving.fileno())
                yield (line := receiving.recv_bytes())
        except (EOFError, OSError):
            child.join()
            yield _line({"error": _why_it_ended(session, child.exitcode)})
            yield _END
        finally:
            child.kill()
            child.join()
            shutil.rmtree(spill.folder_of(child.pid or 0), ignore_errors=True)
            child.close()


def _why_it_ended(session: Session, status: int | None) -> str:
    if status == -signal.SIGALRM:
        return (
            f"This was stopped after {session.time_limit} s. Narrow it, run it with `catalog "
            "query`, or start `catalog view` with a higher --time-limit."
        )
    return f"The process for this request ended with status {status}. Its terminal may say why."


def _work(session: Session, job: str, request: bytes, sending: Connection) -> None:
    from catalog.view.jobs import JOBS

    # The system ends the process, even inside DuckDB, and even if the server has gone.
    for number in signal.SIGALRM, signal.SIGINT, signal.SIGPIPE:
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(session.time_limit)
    os.environ["SHARDCAT_LOCK_WAIT"] = "1"  # Then the page says that it waits, and asks again.
    try:
        tempfile.tempdir = str(spill.private_folder())  # The one folder that its SQL can reach.
        if job not in JOBS:
            raise UsageError(f"There is no job {job!r}.")
        ask = msgspec.json.decode(request, type=get_type_hints(JOBS[job])["ask"])
        for message in JOBS[job](session, ask):
            sending.send_bytes(_line(message))
            signal.alarm(session.time_limit)
    except msgspec.DecodeError as error:
        sending.send_bytes(_line({"error": f"This address is not of a view: {error}."}))
    except ShardcatError as error:
        sending.send_bytes(_line({"error": str(error), "isLocked": isinstance(error, LockedError)}))
    sending.send_bytes(_END)


def _line(message: Message) -> bytes:
    return json.dumps(message, default=vars).encode() + b"\n"
