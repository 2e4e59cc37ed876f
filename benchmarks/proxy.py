"""Proxies in front of the S3 server of `.ci/s3-server`.

Both count bytes and requests. `proxy_to` fails on request, and `delayed` makes the server distant.
"""

import asyncio
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from loaders.storage.stores import call

KEY_ID, SECRET = "test-key-id", "test-secret-key"


def environment(endpoint: str) -> dict[str, str]:
    """The variables that keep every S3 client on loopback."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def new_folder() -> str:
    """The URL of an empty folder. The server makes the bucket at the first upload."""
    return f"s3://shardcat/{uuid.uuid4().hex}"


def upload(source: str | Path, url: str) -> str:
    """Copy a file, or all below a folder."""
    if Path(source).is_file():
        call(url, lambda store, key: store.put(key, Path(source)))
    else:
        for path in Path(source).iterdir():
            upload(path, f"{url}/{path.name}")
    return url


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.faults: Iterator[str] = iter(())
        """For each request in turn: `503`, `drop` (no answer), `cut` (half a body), or ``."""
        self.lock = threading.Lock()
        self.sent = self.requests = self.failed = 0

    def reset(self) -> None:
        self.sent = self.requests = self.failed = 0

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients hang up as they please."""


@contextmanager
def proxy_to(upstream: str) -> Iterator[Proxy]:
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def _relay(self) -> None:
        proxy, content = self.server, self.rfile.read(int(self.headers["Content-Length"] or 0))
        with proxy.lock:
            fault = next(proxy.faults, "")
            proxy.requests += 1
            proxy.failed += bool(fault)
        if fault == "drop":
            return self._hang_up()
        status, headers, body = self._refuse() if fault == "503" else self._forward(content)
        body = b"" if self.command == "HEAD" else body
        body = body[: len(body) // 2] if fault == "cut" else body
        with proxy.lock:
            proxy.sent += len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        if fault == "cut":
            self._hang_up()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _refuse(self) -> tuple[int, dict[str, str], bytes]:
        """Like real servers, it quotes the request, and so the key."""
        quoted = self.headers["Authorization"]
        body = f"<Error><Code>SlowDown</Code><Message>{quoted}</Message></Error>".encode()
        return 503, {"Content-Length": str(len(body))}, body

    def _forward(self, content: bytes) -> tuple[int, dict[str, str], bytes]:
        with closing(HTTPConnection(self.server.upstream)) as connection:
            # The Host header is signed, so it goes on as it came.
            connection.request(self.command, self.path, content or None, dict(self.headers))
            answer = connection.getresponse()
            body, headers = answer.read(), dict(answer.getheaders())
        headers.pop("Transfer-Encoding", None)
        headers.setdefault("Content-Length", str(len(body)))
        return answer.status, headers, body

    def _hang_up(self) -> None:
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class Delay:
    """It relays bytes and parses none, since it shares its cores with what is measured."""

    def __init__(self, upstream: str, seconds: float) -> None:
        self.upstream, self.seconds = urlsplit(upstream), seconds
        self.endpoint = ""
        self.sent = self.requests = 0
        """`sent` includes the answers' headers."""
        self.transports: set[asyncio.Transport] = set()

    def reset(self) -> None:
        self.sent = self.requests = 0


@contextmanager
def delayed(upstream: str, seconds: float) -> Iterator[Delay]:
    """Each request reaches the server so much later. Bandwidth is not limited."""
    delay, loop = Delay(upstream, seconds), asyncio.new_event_loop()
    listening = loop.create_server(lambda: _ClientEnd(delay), "127.0.0.1", 0, backlog=1024)
    server = loop.run_until_complete(listening)
    delay.endpoint = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield delay
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
        loop.run_until_complete(asyncio.sleep(seconds + 0.01))
        for transport in list(delay.transports):
            transport.abort()
        loop.run_until_complete(asyncio.sleep(0))
        loop.close()


class _End(asyncio.Protocol):
    """One of the two connections of a relay. They close together."""

    def __init__(self, delay: Delay, other: "_End | None" = None) -> None:
        self.delay, self.other = delay, other
        self.is_answered = True

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self.delay.transports.add(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.delay.transports.discard(self.transport)
        if self.other:
            self.other.transport.close()

    def send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)


class _ServerEnd(_End):
    def data_received(self, data: bytes) -> None:
        assert self.other
        self.delay.sent += len(data)
        self.other.is_answered = True
        self.other.send(data)


class _ClientEnd(_End):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.pause_reading()
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self) -> None:
        address = self.delay.upstream.hostname or "", self.delay.upstream.port or 80
        try:
            _, self.other = await asyncio.get_running_loop().create_connection(
                lambda: _ServerEnd(self.delay, self), *address
            )
        except OSError:
            self.transport.close()
        else:
            self.transport.resume_reading()

    def data_received(self, data: bytes) -> None:
        assert self.other
        self.delay.requests += self.is_answered  # A client awaits each answer before it asks again.
        self.is_answered = False
        asyncio.get_running_loop().call_later(self.delay.seconds, self.other.send, data)
