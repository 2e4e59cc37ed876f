"""`catalog view` as a process, spoken to over HTTP or through Chromium."""

import http.client
import json
import shutil
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import pytest

from tests.support import child_environment

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@dataclass
class Viewer:
    process: subprocess.Popen
    address: str

    @property
    def port(self):
        return urlsplit(self.address).port

    @property
    def token(self):
        return self.address.partition("=")[2]

    @contextmanager
    def opened(self, path, body=None, **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            with connection.getresponse() as response:
                yield response

    def get(self, path, body=None, **headers):
        with self.opened(path, body, **headers) as response:
            return response.status, response.headers, response.read()

    def started(self, job, **request):
        return self.opened(f"/{self.token}/api/{job}", json.dumps(request))

    def ask(self, job, **request):
        """Its messages, merged as the page merges them."""
        answer = {}
        with self.started(job, **request) as response:
            for key, value in (item for line in response for item in json.loads(line).items()):
                if isinstance(value, list | dict) and answer.get(key):
                    value = answer[key] + value if isinstance(value, list) else answer[key] | value
                answer[key] = value
        assert answer.pop("done")
        return answer

    def ok(self, job, **request):
        answer = self.ask(job, **request)
        assert "error" not in answer, answer["error"]
        return answer

    def at(self, **view):
        return f"{self.address}&{urlencode(view)}"


@contextmanager
def viewer(*arguments, cwd=None, python=sys.executable, env=None, browser=None):
    for name in "starlette", "uvicorn":
        pytest.importorskip(name)
    command = [python, "-m", "catalog", "view", *map(str, arguments)]
    command += ["--no-browser"] * (browser is None)
    env = (env or child_environment()) | {"BROWSER": browser or ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=env, **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            yield Viewer(process, address)
        finally:
            process.send_signal(signal.SIGINT)
            complaints = process.communicate(timeout=60)[1]
        assert "Traceback" not in complaints, complaints


@contextmanager
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("Chromium is not on PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@contextmanager
def tab(browser, address, width=1360, **options):
    """It must end with no error in its console, and have asked no other server for anything."""
    origin, complaints, requests = address.partition("/?")[0] + "/", [], []
    with browser.new_page(viewport={"width": width, "height": 860}, **options) as page:
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        yield page
        assert page.evaluate("window.ran") is None
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert complaints == []
    assert [url for url in requests if not url.startswith((origin, "data:"))] == []
