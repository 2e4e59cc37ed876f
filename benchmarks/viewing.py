"""`catalog view` as a user meets it: from an action in Chromium until the page has its answer.

Each round starts a new server and a new tab. The browser shares the two cores, and draws without a
GPU. The peers only compute, in one warm process: DuckDB the same counts and page of ids, and Pillow
the same thumbnails.
"""

import io
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import duckdb
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.corpora import photo_corpus
from benchmarks.harness import ROUNDS, prepared, require, scratch
from benchmarks.selecting import build_web
from catalog import Catalog
from examples.synthetic import write_web

FILTER, PAGE = "score > 0.1", 60
QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
HAS_CARDS = f"document.querySelectorAll('.cards:not(.stale) .row').length === {PAGE}"
HAS_CHARTS = "document.querySelector('.own') && !document.querySelector('[aria-busy=true]')"
HAS_PHOTOS = "[...document.images].every((image) => image.complete && image.naturalWidth)"
Times = dict[str, list[float]]


@contextmanager
def viewer(browser: Browser, times: Times, *arguments: object) -> Iterator[tuple[Page, str]]:
    command = [sys.executable, "-m", "catalog", "view", "--no-browser", *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(iter(server.stdout or ())).strip()
            times["start-up, until the address is printed"].append(time.perf_counter() - start)
            with browser.new_page(viewport={"width": 1360, "height": 860}) as page:
                yield page, address
        finally:
            server.terminate()


def timed(page: Page, times: Times, action: Callable[[], object], ends: dict[str, str]) -> None:
    """The time until each condition holds, one after another."""
    start = time.perf_counter()
    action()
    for name, condition in ends.items():
        page.wait_for_function(f"() => {condition}", polling=20, timeout=60_000)
        times[name].append(time.perf_counter() - start)


def look_at_text(browser: Browser, times: Times, what: str, kept: int, *arguments: object) -> None:
    with viewer(browser, times, *arguments) as (page, address):
        ends = {f"{what}: first page": HAS_CARDS, f"{what}: and its histograms": HAS_CHARTS}
        timed(page, times, partial(page.goto, address, wait_until="commit"), ends)
        require(page.locator(".chart").count() >= 4, "every column has its chart")
        page.fill("#where", FILTER)
        is_counted = f"document.querySelector('.totals').textContent.includes('{kept:,} rows')"
        ends = {f"{what}: a filter": f"{is_counted} && {HAS_CARDS} && {HAS_CHARTS}"}
        timed(page, times, partial(page.keyboard.press, "Enter"), ends)


def look_at_photos(browser: Browser, times: Times, db: Path) -> None:
    with viewer(browser, times, "--db", db) as (page, address):
        ends = {"photos: first page": f"{HAS_CARDS} && {HAS_PHOTOS}"}
        timed(page, times, partial(page.goto, address, wait_until="commit"), ends)
        page.wait_for_selector("[aria-busy=true]", state="detached")
        is_next = f"document.querySelector('.row footer').textContent.endsWith('row {PAGE}')"
        ends = {"photos: next page": f"{HAS_CARDS} && {is_next} && {HAS_PHOTOS}"}
        timed(page, times, partial(page.dispatch_event, "[rel=next]", "click"), ends)


def counts_alone(db: Path) -> None:
    rows = f"FROM by_dataset.web WHERE {FILTER}"
    with duckdb.connect(db, read_only=True) as connection:
        connection.sql(f"SELECT sample_id {rows} ORDER BY 1 LIMIT {PAGE}").fetchall()
        for bar in "floor(score * 40)::INT", "floor(log10(tokens) * 12)::INT", "topic", "format":
            connection.sql(f"SELECT {bar}, count(*), sum(tokens) {rows} GROUP BY 1").fetchall()


def thumbnails_alone(tar: Path) -> None:
    with tarfile.open(tar) as archive:
        for member in islice((each for each in archive if each.name.endswith(".jpg")), PAGE):
            image = Image.open(archive.extractfile(member) or "")
            image.thumbnail((360, 360), Image.Resampling.BILINEAR)
            image.save(io.BytesIO(), "JPEG", quality=85)


def main() -> None:
    if not (chromium := shutil.which("chromium")):
        print("Skipped: Chromium is not on PATH.")
        return
    work, photos = scratch("viewing"), photo_corpus()
    pages = prepared("web-pages", partial(write_web, shards=200, rows=100_000))
    web, pictures = build_web(pages, work / "web.duckdb"), Catalog(work / "photos.duckdb")
    pictures.build(photos)
    best = web.manifest(
        "SELECT sample_id, tokens FROM samples WHERE score > 0.05 AND topic < 6", work / "best"
    )
    counted = f"SELECT count(*), count_if(topic < 6) FROM samples WHERE {FILTER}"
    kept, kept_of_best = (column[0].as_py() for column in web.query(counted).columns)

    times: Times = defaultdict(list)
    peers = {
        "20M rows: a filter": ("DuckDB alone", partial(counts_alone, web.path)),
        "photos: next page": ("Pillow alone", partial(thumbnails_alone, min(photos.glob("*.tar")))),
    }
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        for _ in range(ROUNDS):
            look_at_text(browser, times, "20M rows", kept, "--db", web.path)
            what = f"a manifest of {best.rows / 1e6:.1f}M of them"
            look_at_text(browser, times, what, kept_of_best, best.path, "--db", web.path)
            look_at_photos(browser, times, pictures.path)
            for peer, run in peers.values():
                start = time.perf_counter()
                run()
                times[peer].append(time.perf_counter() - start)

    targets = {"20M rows: first page": 2, "20M rows: a filter": 1, "photos: next page": 1}
    for name, seconds in times.items():
        median = statistics.median(seconds)
        line = f"{name}: {median:.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
        if name in peers:
            peer = peers[name][0]
            line += f", {statistics.median(times[peer]) / median:.2f}x {peer}"
        if name in targets:
            line += f"; target {targets[name]} s {'met' if median < targets[name] else 'MISSED'}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
