"""`catalog report`: what the page says, and that a browser finds nothing in it to run or fetch."""

import base64
import html
import re
import shutil
import wave
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support import EVERYTHING, image_bytes, pixels, run, write_parquet, write_tar
from tests.support.viewer import QUIET

SCRIPT = "<script>window.ran = 1</script>"
CAPTION = f'"></p>{SCRIPT}<img src=x onerror="window.ran = 1">'
TOPICS = ["$\\nope{$", "<b>&\x01", "日本語"]


@pytest.fixture
def pictures(cat):
    members = {}
    for n in range(24):
        fields = {"source": [SCRIPT, "b"][n % 2], "topic": TOPICS[n % 3], "score": n / 24}
        members |= {f"{n}.png": image_bytes(pixels(n)), f"{n}.txt": CAPTION, f"{n}.json": fields}
    write_tar("pictures/s.tar", members)
    cat.build("pictures")
    cat.select("m", rows=12, by="score", per="topic,source")


def page_of(*arguments):
    run("report", *arguments, "-o", "report.html").ok()
    return Path("report.html").read_text()


def headings(page):
    return re.findall("<h[23]>(.*?)</h", page)


def chart_texts(page):
    charts = map(base64.b64decode, re.findall('svg\\+xml;base64,(.*?)"', page))
    return {text for svg in charts for text in ElementTree.fromstring(svg).itertext()}


def test_a_selection_is_shown_beside_its_corpus_and_text_stays_text(pictures):
    page = page_of("m")

    assert {"Delivered against wanted", "score", "Along the order"} <= set(headings(page))
    assert "50.0% of the corpus" in page
    assert page.count("data:image/jpeg") == 12
    assert "<script" not in page
    assert CAPTION in html.unescape(page)
    assert {"$\\nope{$", "<b>& ", "日本語"} <= chart_texts(page)


def test_the_gallery_follows_its_seed(numbers):
    first, again, other = (page_of("--gallery", 3, "--seed", seed) for seed in (1, 1, 2))

    assert first == again
    drawn = [set(re.findall(r"s\d.arrow</p>data · row \d", page)) for page in (first, other)]
    assert len(drawn[0]) == 3
    assert drawn[0] != drawn[1]
    assert "Gallery" not in page_of("--gallery", 0)


def test_a_mix_is_reported_without_its_catalog_or_a_shard(cat, numbers):
    cat.manifest(f"{EVERYTHING} WHERE n < 8", "low")
    cat.manifest(f"{EVERYTHING} WHERE n >= 8", "high")
    cat.mix({"low": 1, "high": 1}, "m")
    cat.path.unlink()
    (numbers / "s2.arrow").unlink()

    page = page_of("m")

    assert {"Mixture", "component", "Along the order"} <= set(headings(page))
    assert "Stale shards: 1" in page
    assert "row 1</p>" in page or "row 2</p>" in page


def test_odd_values_do_not_stop_a_report(cat):
    scores = [float("nan"), float("inf"), None, -1e300, *range(16)]
    columns = {"score": scores, "same": [1] * 20, "none": [None] * 20, 'a "b': [True, False] * 10}
    write_parquet("odd/s.parquet", columns | {"vector": [[0.5] * 64] * 20, "tokens": [0] * 20})
    cat.build("odd")
    carried = "[1] AS stage, score * 2 AS twice, row_idx % 2 AS value, [sample_id] AS friends"
    cat.manifest(f"SELECT sample_id, {carried} FROM samples", "m", ref="friends")

    assert {"score", "twice", "value"} <= set(headings(page_of("m")))
    assert "score" in headings(page_of())


def test_a_report_overwrites_nothing_but_a_page(cat, numbers):
    assert ".html" in run("report", "-o", cat.path).failed(2)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on PATH")
def test_a_browser_runs_nothing_and_fetches_nothing(pictures):
    playwright = pytest.importorskip("playwright.sync_api")
    page_of("m")
    url, complaints, requests = Path("report.html").resolve().as_uri(), [], []

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        # With the page's policy off, it is the escaping that is tested.
        for bypass, width in ((False, 1280), (True, 360)):
            size = {"width": width, "height": 800}
            page = browser.new_page(viewport=size, bypass_csp=bypass, offline=True)
            page.on("console", lambda message: complaints.append(message.text))
            page.on("pageerror", lambda error: complaints.append(error))
            page.on("request", lambda request: requests.append(request.url))
            page.goto(url)

            assert page.evaluate("window.ran") is None
            assert SCRIPT in page.locator(".label").all_inner_texts()
            assert page.locator(".passage").first.inner_text() == CAPTION
            assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()

    assert complaints == []
    assert {request for request in requests if not request.startswith("data:")} == {url}


def test_the_gallery_follows_the_order_and_references_and_plays_sound(cat):
    with wave.open("silence.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    wav = Path("silence.wav").read_bytes()
    members = {"png": image_bytes(pixels()), "wav": wav}
    write_tar("d/s.tar", {f"k{n}.{end}": data for n in range(9) for end, data in members.items()})
    cat.build("d")
    sql = "SELECT sample_id, [sample_id - 1] AS near FROM samples WHERE row_idx > 0"
    cat.manifest(f"{sql} ORDER BY row_idx DESC", "m", ref="near")

    page = page_of("m", "--in-order", "--gallery", "3")
    assert re.findall(r"<dd>k(\d)</dd>", page) == list("877665")
    assert page.count('src="data:image/jpeg') == 6
    assert page.count(f'src="data:audio/wav;base64,{base64.b64encode(wav).decode()}"') == 6
    assert "Give a manifest" in run("report", "--in-order", "-o", "x.html").stderr
