"""Each screen's jobs, in Chromium."""

import re
import shlex

import duckdb
import pytest

from tests.catalog.view.conftest import MARKUP
from tests.support import column, run, write_jsonl, write_parquet
from tests.support.viewer import chromium, tab, viewer

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


def numbers(page, within="#screen"):
    """The column `n` of the cards."""
    return page.locator(f"{within} .cards:not(.stale) dt:text-is('n') + dd")


def spelled(values):
    return list(map(str, values))


def drag(page, element, start, end):
    box = element.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], y := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], y, steps=4)
    page.mouse.up()


def id_of(web, dataset, row):
    return column(web, f"SELECT sample_id FROM by_dataset.{dataset} ORDER BY dataset_row")[row]


def test_charts_filter_as_sql_that_can_be_edited_and_is_in_the_address(browser, served):
    with tab(browser, served.at(**{"from": "web"}), bypass_csp=True) as page:
        expect(numbers(page)).to_have_text(spelled(range(60)))
        expect(page.locator(".card").nth(5).locator(".passage").first).to_contain_text(MARKUP)
        page.get_by_role("link", name="Next").click()
        expect(numbers(page)).to_have_text(spelled(range(60, 120)))

        page.get_by_role("button", name="it's").click()
        drag(page, page.get_by_label("Histogram of score"), 0.51, 0.74)
        where, kept = page.locator("#where"), [n for n in range(100, 150) if n % 3 == 1]
        expect(where).to_have_value("topic = 'it''s' AND score >= 0.5 AND score < 0.75")
        expect(numbers(page)).to_have_text(spelled(kept))
        expect(page.locator(".totals")).to_contain_text(f"{len(kept)} rows")
        topics = page.get_by_label("topic", exact=True).locator(".bars button")
        expect(topics.filter(has_text="news")).to_have_attribute("title", "news: 0 of 67 rows")
        bars = page.get_by_label("Histogram of score")
        expect(bars.locator(".own:not([height='0'])")).to_have_count(10)
        expect(bars.locator(".all:not([height='0'])")).to_have_count(40)

        page.reload()
        expect(numbers(page)).to_have_text(spelled(kept))
        where.fill("n IN (7, 8, 9) OR n = 199 -- the copy")
        where.press("Enter")
        page.get_by_role("button", name="window.ran").click()
        expect(numbers(page)).to_have_text(["8"])
        page.go_back()
        expect(numbers(page)).to_have_text(["7", "8", "9", "199"])

        where.fill("scoer > 1")
        where.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text('"scoer" not found')
        where.fill("n < 0")
        where.press("Enter")
        page.get_by_role("button", name="Clear the filter").click()
        expect(page.locator(".totals")).to_contain_text("200 rows")


def test_rows_are_sorted_and_grouped_in_a_narrow_dark_window(browser, served):
    with tab(browser, served.at(**{"from": "web"}), width=380, color_scheme="dark") as page:
        page.get_by_label("Sort").select_option("score")
        page.get_by_label("Descending").click()
        expect(numbers(page)).to_have_text(spelled(range(199, 139, -1)))
        page.get_by_label("Group").select_option("topic")
        expect(numbers(page, "[aria-label=news]")).to_have_text(spelled(range(198, 180, -3)))
        page.locator(".group[aria-label=news]").get_by_role("button", name="Show all").click()
        expect(page.locator(".totals")).to_contain_text("67 rows")

        page.get_by_role("button", name="Show charts").click()
        page.get_by_label("Add a chart").select_option("text_stats.lines")
        expect(page.get_by_label("text_stats.lines").locator(".amount")).to_have_text(["67"])
        expect(page.locator("body")).to_have_css("background-color", "rgb(17, 21, 28)")


def test_a_cut_shows_what_remains_and_the_rows_on_either_side(browser, served, web):
    with tab(browser, served.at(**{"from": "web"})) as page:
        page.get_by_label("score", exact=True).get_by_role("button", name="Cut").click()
        expect(page.locator(".remaining")).to_contain_text("100 rows")
        drag(page, page.get_by_role("slider"), 0.5, 0.8)
        expect(page.locator(".remaining")).to_contain_text("40 rows")
        (tokens,) = column(web, "SELECT sum(tokens) FROM by_dataset.web WHERE score >= 0.8")
        expect(page.locator(".remaining b[title]")).to_have_attribute("title", f"{tokens:,}")
        expect(numbers(page, "[aria-label='Just below']")).to_have_text(
            spelled(range(159, 153, -1))
        )
        expect(numbers(page, "[aria-label=From]")).to_have_text(spelled(range(160, 166)))
        page.get_by_role("button", name="Filter by").click()
        expect(page.locator("#where")).to_have_value("score >= 0.8")
        expect(page.locator(".totals")).to_contain_text("40 rows")


def test_a_search_marks_its_hits_and_is_saved_by_the_command_shown(
    browser, served, built, web, monkeypatch
):
    with tab(browser, served.at(sql="n >= 100")) as page:
        page.get_by_label("Search", exact=True).fill("éCRIRE À me@")
        page.keyboard.press("Enter")
        expect(numbers(page)).to_have_text(spelled(kept := range(140, 90, -10)))
        expect(page.locator("mark.hit")).to_have_text(["Écrire à me@"] * 5)
        expect(page.locator(".progress")).to_have_text("The search is complete, with 5 hits")

        (built[0] / "hits.manifest").write_text("")
        page.get_by_role("button", name="Save manifest").click()
        page.get_by_label("File name").fill("hits")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.get_by_role("alert")).to_contain_text("hits.manifest exists already")
        assert (built[0] / "hits.manifest").read_text() == ""
        page.get_by_role("button", name="Replace it").click()
        expect(page.locator(".success")).to_contain_text("Wrote 5 rows")
        words = shlex.split(page.locator(".command pre").inner_text())

    monkeypatch.chdir(built[0])
    saved = web.show("hits.manifest")
    assert shlex.split(saved["command"]) == words
    sql = "SELECT n FROM hits JOIN samples USING (sample_id) ORDER BY hits.rowid"
    assert column(web, sql, with_={"hits": "hits.manifest"}) == list(kept)
    run(*words[1:]).ok()
    assert web.show("hits.manifest")["fingerprint"] == saved["fingerprint"]


def test_a_search_shows_its_progress_and_can_be_stopped(browser, served):
    slow = "(SELECT count(*) FROM range(100_000_000_000) t(i) WHERE hash(i) = 1) = 0"
    with tab(browser, served.at(find="Page", sql=slow)) as page:
        expect(page.locator(".progress")).to_contain_text("0 hits so far, in 0% of the rows")
        page.get_by_role("button", name="Stop").click()
        expect(page.locator(".progress")).to_contain_text("Stopped, with 0 hits")


def test_a_text_has_its_original_its_rules_and_its_relations(browser, served, web):
    with tab(browser, served.at(), bypass_csp=True) as page:
        page.get_by_label("Open this row").nth(9).click()
        sample = page.get_by_label("Sample")
        expect(sample.locator(".whole dt:text-is('n') + dd")).to_have_text("140")
        expect(sample.locator("mark.removed")).to_have_text(["me@example.org."])
        expect(sample.locator("mark.added")).to_have_text(["EMAIL"])
        expect(sample.locator(".whole .tokens")).to_contain_text(
            re.compile("^Page 140.*Écrire à EMAIL<end>$")
        )
        rule = sample.locator(".rule", has_text="gopher_quality")
        expect(rule).to_contain_text("Needs stop_words >= 2, and has 0")
        sql = "SELECT b.n FROM samples a, unnest(a.vector_neighbors) WITH ORDINALITY t(id, place)"
        near = column(
            web, f"{sql} JOIN samples b ON b.sample_id = t.id WHERE a.n = 140 ORDER BY place"
        )
        expect(numbers(page, "[aria-label=Neighbors]")).to_have_text(spelled(near))
        expect(numbers(page, "[aria-label=References]")).to_have_text(spelled(near[:2]))

        page.goto(served.at(sample=id_of(web, "web", 3)))
        expect(numbers(page, "[aria-label=Duplicates]")).to_have_text(["199"])
        page.goto(served.at(sample=id_of(web, "web", 5)))
        expect(sample.locator(".change .passage").first).to_have_text(f"Page 5. {MARKUP} " * 5)


def test_a_chat_has_turns_calls_and_its_trained_tokens(browser, served):
    with tab(browser, served.at(**{"from": "talks"})) as page:
        page.get_by_label("Open this row").first.click()
        expect(page.locator(".whole .role")).to_have_text(["user", "assistant"])
        expect(page.locator(".whole .tokens")).to_have_text(
            '<user>Say "hi"<end><assistant>hi é<end>'
        )
        expect(page.locator(".whole .tokens .trained")).to_have_text(["hi é<end>"])
        page.keyboard.press("ArrowRight")
        expect(page.locator(".whole .call")).to_have_text('weather({ "city": "Tromsø" })')
        page.keyboard.press("Escape")
        expect(page.get_by_label("Sample")).to_have_count(0)


def test_pictures_have_their_marks_and_a_damaged_one_has_its_error(browser, served):
    with tab(browser, served.at(**{"from": "photos"})) as page:
        expect(page.locator(".grid img")).to_have_count(7)
        expect(page.locator(".card").nth(2).locator(".problem")).to_contain_text("damaged")
        assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")

        page.get_by_label("Source").select_option("coco")
        expect(page.locator(".marks rect")).to_have_count(4)
        page.get_by_label("Open this row").first.click()
        expect(page.locator(".whole .marks text")).to_have_text(["cup", "pole"])
        box = page.locator(".whole .marks rect").first
        assert [box.get_attribute(key) for key in ("x", "y", "width", "height")] == spelled(
            [1.0, 2.0, 3.0, 2.0]
        )
        expect(page.locator(".whole .marks image")).to_be_visible()
        page.keyboard.press("m")
        expect(box).to_be_hidden()


@pytest.mark.parametrize(
    ("dataset", "seconds"), [("sounds", [2, 1]), ("clips", [3, 2]), ("spans", [1.5])]
)
def test_recordings_play(browser, served, dataset, seconds):
    play = "async (player) => { player.muted = true; await player.play(); return player.duration; }"
    with tab(browser, served.at(**{"from": dataset})) as page:
        expect(players := page.locator("audio, video")).to_have_count(len(seconds))
        assert [each.evaluate(play) for each in players.all()] == pytest.approx(seconds, abs=0.15)


def test_a_step_has_the_loaders_documents_and_a_sample_its_steps(browser, served, built):
    batch = built[1][3]
    with tab(browser, served.at(screen="step", ranks=2)) as page:
        expect(page.get_by_label("Step", exact=True)).to_have_value("4")
        page.keyboard.press("ArrowLeft")
        page.get_by_role("link", name="Rank 1").click()
        wanted = [
            f"web · {(id >> 32) - 1}.parquet · row {id & 0xFF}"
            for ids in batch["sample_id"][2:]
            for id in ids
        ]
        expect(page.locator(".document a")).to_have_text(wanted)
        page.locator(".document a").first.click()
        page.get_by_label("Steps").get_by_role("link", name="Step 3").first.click()
        expect(page.get_by_label("Step", exact=True)).to_have_value("3")
        expect(page.locator(".document a").filter(has_text=wanted[0]).first).to_be_visible()


def test_keys_move_and_tag_while_others_write_and_tags_last(browser, cat):
    write_jsonl("notes/b.jsonl", [{"text": f"note {n}", "n": n} for n in range(61)])
    cat.build("notes")
    shown = lambda page: page.locator(".whole dt:text-is('n') + dd")  # noqa: E731
    with viewer() as first, tab(browser, first.address) as page:
        page.get_by_label("Open this row").nth(59).click()
        expect(shown(page)).to_have_text("59")
        page.keyboard.press("t")
        page.keyboard.type(f"{MARKUP}\n")
        page.keyboard.press("j")
        expect(shown(page)).to_have_text("60")  # On the next page.
        expect(page.get_by_label("Tags").last).to_have_attribute("aria-busy", "false")
        expect(page.locator("[aria-busy=true]")).to_have_count(0)

        with duckdb.connect(cat.path):
            page.keyboard.press("1")
            expect(page.locator(".notice")).to_contain_text("Another process is writing")
        expect(page.locator(".notice")).to_have_count(0)
        expect(page.get_by_label("Tags").last).to_have_attribute("aria-busy", "false")

        write_jsonl("notes/a.jsonl", [{"text": "new", "n": -1}])
        cat.build("notes", replace=True)
        page.keyboard.press("Escape")
        page.get_by_role("link", name="Previous").click()
        expect(page.locator(".totals")).to_contain_text("62 rows")

    tagged = "SELECT n FROM samples JOIN sample_tags USING (sample_key) ORDER BY n"
    assert column(cat, tagged) == [59, 60]
    with viewer() as second, tab(browser, second.address, bypass_csp=True) as page:
        page.get_by_label("Tags").get_by_role("button", name="only").click()
        expect(numbers(page)).to_have_text(["59", "60"])
        expect(page.locator(".badge.tag")).to_have_text([MARKUP] * 2)
        page.get_by_role("button", name="without").click()
        expect(page.locator(".totals")).to_contain_text("60 rows")
        page.get_by_role("link", name="Step").click()
        expect(page.locator(".empty")).to_contain_text("--state")


def test_keys_that_come_before_their_row_tag_that_row_and_a_cut_drops_nan(browser, cat):
    scores = [float("nan") if n % 10 == 9 else n / 70 for n in range(70)]
    write_parquet("notes/0.parquet", {"n": range(70), "score": scores})
    cat.build("notes")
    with viewer() as running, tab(browser, running.address) as page:
        page.get_by_label("Open this row").nth(56).click()
        page.keyboard.type("jtjunk1\nj1jj1j11")
        expect(page.locator(".whole dt:text-is('n') + dd")).to_have_text("61")
        expect(page.locator("[aria-busy=true]")).to_have_count(0)
        tagged = "SELECT n || tag FROM samples JOIN sample_tags USING (sample_key) ORDER BY n"
        assert column(cat, tagged) == ["57junk1", "58junk1", "60junk1"]

        page.goto(running.at(cut="score", edge="0.5"))
        expect(page.locator(".remaining")).to_contain_text("31 rows")
        page.get_by_role("button", name="Filter by").click()
        expect(page.locator(".totals")).to_contain_text("31 rows")
