"""Who may talk to the server, and what a browser may do with its answers.

Every path starts with the token. A cookie would also go to other users' servers on this machine,
since cookies ignore the port.
"""

import base64
import hashlib
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
"""With any port, since a tunnel may have another."""


def headers_for(page: str) -> dict[str, str]:
    """The page's one inline script is its import map."""
    (imports,) = re.findall(r'<script type="importmap">(.*?)</script>', page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(imports.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; "
        "img-src 'self' data:; media-src 'self'; connect-src 'self'; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    )
    return {
        "Content-Security-Policy": policy,
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
        "Cross-Origin-Resource-Policy": "same-origin",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cache-Control": "no-store",
    }


class Guard:
    def __init__(self, app: ASGIApp, token: str, headers: dict[str, str]) -> None:
        self._app, self._token, self._headers = app, token, headers
        self._ticket: str | None = None

    def ticket(self) -> str:
        """A token that works once, for a command line, which other users can read."""
        self._ticket = secrets.token_urlsafe(24)
        return self._ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(self._headers)
            await send(message)

        await (self._answer(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _answer(self, request: Request) -> Response | None:
        """None lets the request through."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if not _HOST.fullmatch(host):
            return PlainTextResponse("The viewer answers only at 127.0.0.1 and localhost.", 403)
        if origin not in (None, f"http://{host}"):
            return PlainTextResponse("The viewer answers only its own page.", 403)
        path, given = request.scope["path"], request.query_params.get("token", "")
        if path == "/" and (_is(given, self._token) or _is(given, self._ticket)):
            self._ticket = self._ticket if _is(given, self._token) else None
            query = request.url.remove_query_params("token").query
            return RedirectResponse(f"/{self._token}/{'?' * bool(query)}{query}")
        if _is(path[1:].partition("/")[0], self._token):
            return None
        return PlainTextResponse(
            "Open the address that `catalog view` printed, token and all.", 403
        )


def _is(given: str, secret: str | None) -> bool:
    return secret is not None and secrets.compare_digest(
        given.encode(errors="replace"), secret.encode()
    )
