"""The page's files, its jobs and the files of rows, over HTTP on loopback."""

import json
import mimetypes
import secrets
import shutil
import socket
import threading
import webbrowser
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from pathlib import Path

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from catalog.db import spill
from catalog.view import child
from catalog.view.guard import Guard, headers_for
from catalog.view.session import Message, Session
from loaders.errors import ShardcatError, reason

_PAGE = Path(__file__).with_name("page")
_CARDS = Path(__file__).parents[1] / "cards" / "cards.css"
_JOBS_AT_ONCE, _FILES_KEPT = 8, 16


def serve(session: Session, port: int, browser: bool, announce: Callable[[str], None]) -> None:
    """Until Ctrl-C. `announce` is given the address, once it answers."""
    child.prepare()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise ShardcatError(
            f"Cannot listen on port {port}: {reason(error)}. Give another."
        ) from None
    folder = spill.private_folder()
    try:
        with listener, suppress(KeyboardInterrupt):
            anyio.run(_serve, _Routes(session, folder), listener, browser, announce)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


async def _serve(
    routes: "_Routes", listener: socket.socket, browser: bool, announce: Callable[[str], None]
) -> None:
    if error := (await routes.result(routes.session, "check", {})).get("error"):
        raise ShardcatError(error)
    token = secrets.token_urlsafe(24)
    pages = [
        Route("/api/{job}", routes.job, methods=["POST"]),
        Route("/file", routes.file),
        Route("/cards.css", lambda _: FileResponse(_CARDS)),
        Mount("/", StaticFiles(directory=_PAGE, html=True)),
    ]
    headers = headers_for((_PAGE / "index.html").read_text(encoding="utf-8"))
    guard = Guard(Starlette(routes=[Mount(f"/{token}", routes=pages)]), token, headers)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token="
    announce(address + token)
    if browser:  # Some browsers are waited for.
        threading.Thread(
            target=webbrowser.open, args=[address + guard.ticket()], daemon=True
        ).start()
    config = uvicorn.Config(
        guard,
        ws="none",
        lifespan="off",
        log_level="error",
        proxy_headers=False,
        timeout_graceful_shutdown=1,
    )
    await uvicorn.Server(config).serve([listener])


class _Routes:
    def __init__(self, session: Session, folder: Path) -> None:
        self.session, self._folder = session, folder
        self._turns = anyio.Semaphore(_JOBS_AT_ONCE)
        self._files: dict[str, tuple[Path, str]] = {}
        """The last few that were sent, by their query. A player asks for range after range."""

    async def job(self, request: Request) -> Response:
        lines = self._lines(self.session, request.path_params["job"], await request.body())
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def file(self, request: Request) -> Response:
        query, ask = request.url.query, request.query_params
        if query not in self._files or "range" not in request.headers:
            path = self._folder / secrets.token_hex(8)
            numbers = {key: int(ask[key]) for key in ("at", "item") if ask.get(key, "").isdecimal()}
            made = await self.result(replace(self.session, file=path), "file", {**ask, **numbers})
            if "error" in made:
                path.unlink(missing_ok=True)
                return PlainTextResponse(made["error"].encode(errors="replace"), 404)
            self._keep(query, path, made["type"])
        path, kind = self._files[query]
        name = ask.get("column", "") + (mimetypes.guess_extension(kind) or "")
        return FileResponse(path, media_type=kind, filename=name)

    async def result(self, session: Session, job: str, ask: Message) -> Message:
        lines = self._lines(session, job, json.dumps(ask).encode())
        return {key: value async for line in lines for key, value in json.loads(line).items()}

    async def _lines(self, session: Session, job: str, request: bytes) -> AsyncIterator[bytes]:
        async with self._turns, aclosing(child.run(session, job, request)) as lines:
            async for line in lines:
                yield line

    def _keep(self, query: str, path: Path, kind: str) -> None:
        for old in [query, *list(self._files)[:-_FILES_KEPT]]:
            if old in self._files:
                self._files.pop(old)[0].unlink()
        self._files[query] = path, kind
