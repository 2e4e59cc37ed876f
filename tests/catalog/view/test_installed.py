"""The viewer on the demo, outside the checkout. `make wheel-check` runs it from a wheel."""

import os
import sys

import pytest

from tests.support.viewer import chromium, tab, viewer


def test_the_demo_is_shown_with_no_request_to_another_host(demo):
    expect = pytest.importorskip("playwright.sync_api").expect
    python = os.environ.get("WHEEL_PYTHON")
    env = python and {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with (
        chromium() as browser,
        viewer("train.manifest", python=python or sys.executable, env=env) as running,
        tab(browser, running.address) as page,
    ):
        expect(page.locator(".grid img")).to_have_count(60)
        expect(page.get_by_label("colour").locator(".bars button")).to_have_count(3)
        expect(page.locator(".frame").first).to_have_css("position", "relative")
        page.get_by_label("Open this row").first.click()
        expect(page.locator(".whole figcaption")).to_contain_text("32 × 32")  # noqa: RUF001
