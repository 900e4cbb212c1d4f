"""The page in a real Chromium, against a real server."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, of the dev extra")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
expect = playwright.expect
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def context():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(
            viewport={"width": 1280, "height": 720}, reduced_motion="reduce"
        )
        context.set_default_timeout(PATIENCE_MS)
        yield context
        browser.close()


@pytest.fixture
def tab(context, world):
    """Opens the review in a new tab. No tab may raise an error, or ask another server."""
    errors, requests, servers = [], [], []

    def open_tab():
        servers.append(servers[0] if servers else world.serve())
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(servers[0].address)
        return page

    yield open_tab
    for page in context.pages:
        page.close()
    assert not errors and all(url.startswith(servers[0].address) for url in requests)


def shown(page, title):
    """The paths of the grid, once it is the view `title` and its pictures have loaded."""
    expect(page.locator("#title")).to_have_text(title)
    expect(page.locator("#grid[aria-busy=false] .card").first).to_be_visible()
    page.evaluate("Promise.allSettled([...document.images].map((image) => image.decode()))")
    return page.locator(".card").evaluate_all("(cards) => cards.map((card) => card.title)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def expect_labelled(page, count):
    expect(page.locator(".card.labelled")).to_have_count(count)


def test_clicks_move_pictures_one_key_confirms_the_page_and_undo_returns_to_it(world, files, tab):
    world.open()
    page = tab()
    paths = shown(page, "Up next")
    page.click("#card-1")
    page.click("#card-3", modifiers=["Shift"])
    page.click("#chips button:has-text('forest')")
    expect_labelled(page, 3)
    assert world.saved() == (moved := dict.fromkeys(paths[1:4], "forest"))
    expect(page.locator("#totals")).to_contain_text(re.compile("^3 labelled.*up to date"))
    assert shown(page, "Up next") == paths

    press(page, "Enter")
    expect(page.locator("#totals")).to_contain_text("24 labelled")
    assert world.saved() == {path: world.truth(world.number(path)) for path in paths} | moved
    assert not set(shown(page, "Up next")) & set(paths)
    press(page, "u")
    expect_labelled(page, 3)
    assert shown(page, "Up next") == paths and world.saved() == moved
    page.reload()
    shown(page, "Up next")
    press(page, "Control+z")
    expect(page.locator("#totals")).to_contain_text("0 labelled")

    for size in ({"width": 1280, "height": 720}, {"width": 768, "height": 1024}):
        page.set_viewport_size(size)
        for selector in ("#card-23", "#confirm", "[data-do=finish]"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def test_from_no_class_to_the_tags_by_keyboard_alone(world, files, tab):
    markup = "<img src=x onerror=alert(1)> dog"
    dogs = world.add("dog", 3, folder="photos/<b>pets")
    review = world.open(names=(), is_loaded=False)
    page = tab()
    expect(page.locator("#empty h2")).to_have_text("Start with a class")
    press(page, "c")
    page.keyboard.type("unknown\n")
    expect(page.locator("#sheet .error")).to_contain_text("choose another name")
    press(page, "Control+a")
    page.keyboard.type("beach\n")
    expect(page.locator("#empty h2")).to_have_text("Reading the first pictures")
    world.load(np.arange(63))
    assert set(shown(page, "beach")) == set(files["beach"])
    expect(page.locator("#progress")).to_contain_text("63 of 63 ready")

    press(page, "/")
    page.keyboard.type("a dog\n")
    found = shown(page, "“a dog”")
    assert set(found[:3]) == set(dogs)
    press(page, "ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight", "m")
    page.keyboard.insert_text(markup)
    press(page, "Enter")
    expect_labelled(page, 3)
    expect(page.locator("#card-0 .name")).to_have_text(markup)
    expect(page.locator("#sheet")).to_be_hidden()
    press(page, "v")
    expect(page.locator(".path")).to_have_text(found[2])
    press(page, "ArrowRight", "0")
    expect_labelled(page, 4)
    assert world.saved() == dict.fromkeys(dogs, markup) | {found[3]: "unknown"}
    expect(page.locator(".scores button")).to_have_count(3)
    assert page.locator("img[src=x], .path b").count() == 0
    press(page, "l")
    assert shown(page, "More like this")[0] == found[4]

    press(page, "g", "d", "o", "Enter")
    expect(page.locator("#title")).to_have_text(markup)
    press(page, "r")
    page.keyboard.type("dog\n")
    expect(page.locator("#title")).to_have_text("dog")
    press(page, "j", "ArrowDown", "Enter")
    shown(page, "Fits no class")
    assert review.tags.record.classes == ("beach",) and set(world.saved().values()) == {"unknown"}

    press(page, "s")
    count = len(shown(page, "Spot check"))
    press(page, "ArrowRight", "0", "Enter")
    expect(page.locator("#precision")).to_contain_text(f"{count - 1} of {count} random tags right")
    press(page, "f")
    expect(page.get_by_role("button", name="Write tags")).to_be_focused()
    press(page, "Enter")
    expect(page.locator("#sheet .good")).to_contain_text(f"{count + 4} from you")
    assert len(world.rows("labels-tags.csv")) == 63


def test_a_failed_save_is_shown_and_can_be_repeated(world, files, tab):
    world.open()
    page = tab()
    paths = shown(page, "Up next")
    Path("labels.csv").mkdir()
    press(page, "ArrowRight", "2")
    expect(page.locator("#card-0")).to_contain_text("Not saved")
    press(page, "ArrowLeft", "v", "Enter", "v")  # confirms the unsaved label, and not the guess
    expect(page.locator("#card-0 .name")).to_have_text("forest")
    press(page, "Enter")
    expect(page.locator("#alerts")).to_contain_text(
        "24 decisions not saved. labels.csv is not a file"
    )
    assert shown(page, "Up next") == paths and not page.locator(".card.labelled").count()
    Path("labels.csv").rmdir()
    press(page, "t")
    expect_labelled(page, 24)
    expect(page.locator("#alerts")).to_be_empty()
    assert len(world.saved()) == 24 and world.saved()[paths[0]] == "forest"

    world.stack.close()
    expect(page.locator("#alerts")).to_contain_text("The server does not answer")
    press(page, "3")
    expect(page.locator("#card-1")).to_have_class(re.compile("failed"))


def test_a_second_tab_sees_the_firsts_labels_and_cannot_overwrite_them_unseen(world, files, tab):
    world.open()
    first, second = tab(), tab()
    paths = shown(first, "Up next")
    assert shown(second, "Up next") == paths
    press(first, "ArrowRight", "Alt+2", "0", "Control+Shift+Z")  # two of the browser's own keys
    expect_labelled(second, 1)
    second.route("**/api/status", lambda route: route.abort())  # so that it falls behind
    press(first, "0")
    expect_labelled(first, 2)
    press(second, "Enter")
    expect(second.locator("#toast")).to_contain_text("labelled elsewhere meanwhile: 1 picture")
    assert [world.saved()[path] for path in paths[:2]] == ["unknown", "unknown"]
    expect_labelled(first, 24)

    press(first, "n")
    expect_labelled(first, 0)
    others = [path for path in shown(first, "Up next") if "beach" not in path]
    world.review.rename_class("beach", "sandy beach")
    expect(first.locator("#classes")).to_contain_text("sandy beach")
    press(first, "Enter")  # the guesses of a class that has gone are left for a later page
    expect(first.locator("#totals")).to_contain_text(f"{24 + len(others)} labelled")
    assert 0 < len(others) < 24
