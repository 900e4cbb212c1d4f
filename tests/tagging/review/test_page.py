"""The page in a real Chromium, against a real server.

TEST_BROWSER=firefox-esr runs them in Firefox, which Playwright 1.59 can drive and 1.66 cannot.
"""

import os
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright, of the dev extra")
BROWSER = os.environ.get("TEST_BROWSER", "chromium")
pytestmark = pytest.mark.skipif(not shutil.which(BROWSER), reason=f"needs {BROWSER} on PATH")
expect = playwright.expect
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def context():
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        kind, channel = (
            (driver.firefox, "moz-firefox") if "fox" in BROWSER else (driver.chromium, None)
        )
        browser = kind.launch(channel=channel, executable_path=shutil.which(BROWSER))
        context = browser.new_context(
            viewport={"width": 1280, "height": 720}, reduced_motion="reduce"
        )
        context.set_default_timeout(PATIENCE_MS)
        yield context
        browser.close()


@pytest.fixture
def tab(context, world):
    """Opens the review in a new tab. No tab may raise an error, or ask another server."""
    errors, requests, servers = [], [], {}

    def open_tab():
        if world.review not in servers:
            servers[world.review] = world.serve()
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(servers[world.review].address)
        return page

    yield open_tab
    for page in context.pages:
        page.close()
    addresses = tuple(server.address for server in servers.values())
    assert not errors and all(url.startswith(addresses) for url in requests)


def shown(page, title):
    """The paths of the grid, once it is the view `title` and its pictures have loaded."""
    expect(page.locator("#title")).to_have_text(title)
    expect(page.locator("#grid[aria-busy=false] .card").first).to_be_visible()
    page.evaluate("Promise.allSettled([...document.images].map((image) => image.decode()))")
    return page.locator(".card").evaluate_all("(cards) => cards.map((card) => card.title)")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def enter(page):
    """Press Enter, late enough not to be the second half of a double press."""
    expect(page.locator("#confirm")).not_to_have_class(re.compile("hushed"))
    press(page, "Enter")


def fill_in(page, key, text):
    press(page, key)
    page.keyboard.insert_text(text)
    press(page, "Enter")


def expect_total(page, count):
    expect(page.locator("#totals b")).to_have_text(f"{count} labelled")


def selected(page):
    cards = page.locator(".card[aria-selected=true]")
    return cards.evaluate_all("(cards) => cards.map((card) => +card.dataset.place)")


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

    enter(page)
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
    if BROWSER == "chromium":  # the emulation does not reach Firefox
        expect(page.locator("body")).not_to_have_css("background-color", light)


def test_from_no_class_to_the_tags_by_keyboard_alone(world, files, tab):
    markup = "<img src=x onerror=alert(1)> dog"
    dogs = world.add("dog", 3, folder="photos/<b>pets")
    review = world.open(names=(), is_loaded=False)
    page = tab()
    expect(page.locator("#title")).to_have_text("Suggested names")
    press(page, "c")
    page.keyboard.type("unknown\n")
    expect(page.locator("#sheet .error")).to_contain_text("choose another name")
    press(page, "Control+a")
    page.keyboard.type("beach\n")
    expect(page.locator("#empty h2")).to_have_text("Reading the first images")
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
    expect(page.locator(".path")).to_have_text(found[3])
    press(page, "0")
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
    expect(page.locator("#sheet")).to_be_hidden()
    press(page, "j", "ArrowDown", "ArrowDown", "Enter")
    enter(page)
    shown(page, "unknown")
    assert review.now.record.classes == ("beach",) and set(world.saved().values()) == {"unknown"}

    press(page, "s")
    count = len(shown(page, "Spot check"))
    press(page, "ArrowRight", "0")
    enter(page)
    expect(page.locator("#precision")).to_contain_text(
        f"{count - 1} of {count} random guesses right"
    )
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
    press(page, "ArrowLeft", "v")
    shown(page, "Up next")
    press(page, "Enter", "v")  # confirms the unsaved label, and not the guess
    expect(page.locator("#card-0 .name")).to_have_text("forest")
    enter(page)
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
    enter(second)
    expect(second.locator("#toast")).to_contain_text("changed elsewhere meanwhile: 1 image")
    assert [world.saved()[path] for path in paths[:2]] == ["unknown", "unknown"]
    expect_labelled(first, 24)


def test_a_tag_has_a_grid_a_spot_check_and_a_column(world, files, tab):
    dogs = world.add("dog", 60)
    world.open(names=(), tags=("dog", "snow"))
    page = tab()
    paths = shown(page, "dog")
    page.dblclick("#card-0 button:text('No')")
    press(page, "ArrowRight", "ArrowRight", "1", "0")
    expect_labelled(page, 3)
    assert world.saved("dog") == dict(zip(paths, "010", strict=False)) and not world.saved()
    enter(page)
    expect_total(page, 24)

    press(page, "s")
    expect(page.locator("#about")).to_contain_text("at random")
    drawn = shown(page, "dog")
    assert page.locator(".card [aria-pressed=true]").all_inner_texts() == ["Yes"] * 24
    press(page, "0")
    enter(page)
    expect(page.locator("#precision")).to_contain_text("96% precision23 of 24")
    assert [world.saved("dog")[path] for path in drawn] == ["0"] + ["1"] * 23

    page.click("#tags button:has-text('snow')")
    paths = shown(page, "snow")
    expect(page.locator("#precision")).to_contain_text("not measured")
    press(page, "v")
    page.click("[data-tag=snow] button:text('Yes')")
    if world.saved("dog").get(paths[0]) != "1":
        page.click("[data-tag=dog] button:text('Yes')")
    expect(page.locator(".answers [aria-pressed=true]")).to_have_text(["Yes", "Yes"])
    press(page, "Escape", "f")
    page.click("text=Write tags")
    expect(page.locator("#sheet .good")).to_contain_text("1 from you")
    rows = {row["path"]: row for row in world.rows("labels-tags.csv")}
    assert (rows[paths[0]]["tags"], rows[drawn[1]]["score:dog"]) == ("dog|snow", "1")
    assert sum("dog" in rows[path]["tags"] for path in dogs) > 50


def test_names_are_suggested_and_a_tag_starts_from_a_search_or_an_image(world, files, tab):
    dogs, sheds = world.add("dog", 4), world.add("zzz", 6)
    review = world.open(names=())
    page = tab()
    for name, kind in [("beach", "Class"), ("kitchen", "Tag")]:
        tile = page.locator(".tile", has=page.get_by_text(name, exact=True))
        tile.get_by_text(f"+ {kind}").click()
        expect(tile).to_contain_text(f"Added as a {kind.lower()}")
    assert (review.now.record.classes, review.now.record.tags) == (("beach",), ("kitchen",))

    fill_in(page, "/", "dog")
    found = shown(page, "“dog”")
    page.click("#card-0")
    page.click("text=Make this a tag")
    press(page, "Enter")
    assert set(dogs) - {found[0]} <= set(shown(page, "dog"))
    assert world.saved("dog") == {found[0]: "1"}

    fill_in(page, "/", "zzz")
    found = shown(page, "“zzz”")
    page.click("#card-2")
    press(page, "l")
    assert shown(page, "More like this")[0] == found[2]
    expect(page.locator("#source img")).to_have_attribute(
        "src", f"pictures/{world.number(found[2])}/small"
    )
    page.click("#source button")
    assert shown(page, "“zzz”") == found
    page.go_forward()
    shown(page, "More like this")
    press(page, "v")
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    press(page, "Escape")
    fill_in(page, "k", "17")
    expect(page.locator("#title")).to_have_text("17")
    expect_total(page, 1)
    assert world.saved("17") == {found[2]: "1"} and found[2] in sheds


def test_labels_and_the_spot_check_follow_a_move(world, files, tab):
    world.open()
    page = tab()
    paths = shown(page, "Up next")
    press(page, "a", "3", "s")
    shown(page, "Spot check")
    enter(page)
    expect(page.locator("#precision")).to_contain_text(re.compile("% precision\\d+ of \\d+ random"))
    figure, before = page.locator("#precision").text_content(), world.saved()
    page.close()

    Path("photos").rename("holiday")
    world.open("holiday")
    page = tab()
    expect_total(page, len(before))
    expect(page.locator("#precision")).to_have_text(figure)
    press(page, "f")
    page.click("text=Write tags")
    page.click("text=Write sidecars")
    expect(page.locator("#sheet .good")).to_have_count(2)
    moved = {path.replace("photos", "holiday"): label for path, label in before.items()}
    rows = [row for row in world.rows("labels-tags.csv") if row["source"] == "person"]
    assert world.saved() == {row["path"]: row["label"] for row in rows} == moved
    assert all(">kitchen<" in Path(f"holiday/{Path(p).name}.xmp").read_text() for p in paths)


def test_an_old_none_is_offered_again_for_a_new_class(world, files, tab):
    dogs, cats = world.add("dog", 8), world.add("cat", 8)
    review = world.open()
    world.answer(range(len(review.library)))
    page = tab()
    expect(page.locator("#empty h2")).to_have_text("Every image is decided")
    page.click("#classes button:has-text('beach')")  # it reads 20 + 0
    assert set(shown(page, "beach")) == set(files["beach"])
    fill_in(page, "c", "dog")
    assert set(offered := shown(page, "dog")) == set(dogs)
    press(page, "ArrowRight", "0")
    enter(page)
    expect_total(page, 76)
    assert [path for path in (*offered, *cats) if world.saved()[path] == "dog"] == offered[1:]
    assert not world.open().group().is_open.any()


def test_a_second_press_does_not_confirm_the_page(world, files, tab):
    world.open()
    page = tab()
    shown(page, "Up next")
    press(page, "Shift+ArrowRight", "Shift+ArrowRight")
    page.dblclick("#confirm")
    press(page, "Shift+ArrowRight", "Enter", "Enter")
    page.dblclick("#chips button:has-text('beach')")
    fill_in(page, "m", "forest")
    expect_labelled(page, 7)
    enter(page)  # also a slow one only asks
    expect(page.locator("#confirm")).to_contain_text("Confirm the other 17 too?")
    fill_in(page, "/", "beach")
    press(page, "Enter")
    shown(page, "“beach”")
    enter(page)
    expect(page.locator("#toast")).to_contain_text("Select the images")
    assert len(world.saved()) == 7


def test_guesses_are_made_again_for_a_class_that_is_added_from_a_search(world, files, tab):
    glaciers = world.add("glacier", 12)
    world.open()
    page = tab()
    shown(page, "Up next")
    fill_in(page, "/", "glacier")
    found = shown(page, "“glacier”")
    expect(page.locator("#card-11 .name")).to_have_text("unknown")
    press(page, "Shift+ArrowRight", "Shift+ArrowRight")
    fill_in(page, "m", "glacier")
    expect_labelled(page, 3)
    expect(page.locator("#card-11 .name")).to_have_text("glacier")
    assert shown(page, "“glacier”") == found
    press(page, *["Shift+ArrowRight"] * 8, "Enter")
    expect_labelled(page, 12)
    assert world.saved() == dict.fromkeys(glaciers, "glacier")


def test_ranges_shrink_and_start_anew_and_undo_returns_to_its_image(world, files, tab):
    world.open()
    page = tab()
    paths = shown(page, "Up next")
    press(page, "ArrowRight", *["Shift+ArrowRight"] * 3, "Shift+ArrowLeft")
    assert selected(page) == [0, 1, 2]
    press(page, "1", "Shift+ArrowRight")
    assert selected(page) == [3, 4]
    press(page, "2", "1")
    expect_labelled(page, 6)
    press(page, "u")
    expect(page.locator("#card-5")).to_have_class(re.compile("^(?!.*labelled).*cursor"))
    press(page, "3", "n")
    expect_labelled(page, 0)
    expect(page.locator("#grid")).to_have_attribute("aria-busy", "false")
    press(page, "u")
    expect(page.locator("#card-5")).to_have_class(re.compile("cursor"))
    press(page, "0")
    expect_labelled(page, 6)
    assert world.saved() == dict(
        zip(paths, ["beach"] * 3 + ["forest"] * 2 + ["unknown"], strict=False)
    )


def test_no_class_is_chosen_or_merged_by_default(world, files, tab):
    review = world.open(names=("street", "beach", "forest"))
    world.label(files["beach"][:2], "beach")
    page = tab()
    paths = shown(page, "Up next")
    press(page, "ArrowRight")
    fill_in(page, "m", "tree")
    expect_labelled(page, 1)
    assert world.saved()[paths[0]] == "tree"
    fill_in(page, "m", "for")
    expect(page.locator("#sheet .error")).to_contain_text("arrow keys")
    press(page, "Escape")
    fill_in(page, "g", "beach")
    shown(page, "beach")
    press(page, "j", "Enter")
    expect(page.locator("#sheet .error")).to_contain_text("arrow keys")
    press(page, "ArrowDown", "Enter")
    expect(page.locator("#sheet")).to_contain_text("gives its 2 labels to street")
    assert "beach" in review.now.record.classes and len(world.saved()) == 3


def test_a_tab_saves_and_undoes_after_a_rename_in_another_and_after_a_restart(world, files, tab):
    world.open()
    first, second = tab(), tab()
    paths = shown(first, "Up next")
    press(first, "ArrowRight", "1")
    expect_labelled(first, 1)
    first.route("**/api/status", lambda route: route.abort())  # so that it falls behind
    second.click("#classes button:has-text('beach')")
    shown(second, "beach")
    fill_in(second, "r", "sandy beach")
    shown(second, "sandy beach")
    second.close()
    press(first, "1")
    expect_labelled(first, 2)
    assert world.saved() == dict.fromkeys(paths[:2], "sandy beach")
    first.unroute("**/api/status")
    press(first, "u", "u")
    expect_labelled(first, 0)
    assert not world.saved()

    world.stack.close()
    press(first, "2")
    expect(first.locator("#alerts")).to_contain_text("1 decision not saved")
    world.add("dog", 30)  # which changes the images' numbers
    world.open()
    tab()
    expect(first.locator("#toast")).to_contain_text("Saved 1 earlier decision")
    assert world.saved() == {paths[0]: "forest"} and first.url == world.server.address


def test_undo_and_a_reload_keep_a_spot_checks_wrong_guesses(world, files, tab):
    world.open()
    page = tab()
    shown(page, "Up next")
    press(page, "s")
    drawn = shown(page, "Spot check")
    press(page, "Shift+ArrowRight", "0")
    enter(page)
    expect(page.locator("#precision")).to_contain_text("22 of 24")
    expect_labelled(page, 0)
    press(page, "u")
    expect_labelled(page, 2)
    page.reload()
    assert shown(page, "Spot check") == drawn
    enter(page)
    expect(page.locator("#precision")).to_contain_text("92% precision22 of 24")
    page.click("text=Learn from the spot check")
    expect(page.locator("#precision")).to_contain_text("(old)")


def test_a_hung_server_an_absent_file_and_a_failed_finish_are_shown(world, files, tab, monkeypatch):
    monkeypatch.setattr("pipeline.tagging.review.server.RETRY_SECONDS", 0.1)
    world.open()
    Path("photos").rename("unmounted")
    page = tab()
    threading.Thread(target=world.server.load, daemon=True).start()
    expect(page.locator(".gone")).to_have_count(24)
    expect(page.locator("#unreadable")).to_have_text("24 files cannot be read")
    Path("unmounted").rename("photos")
    expect(page.locator(".card img")).to_have_count(24)
    expect(page.locator("#unreadable")).to_be_hidden()

    page.clock.install()
    page.route("**/api/decide", lambda route: None)
    with page.expect_request("**/api/decide"):
        press(page, "ArrowRight", "1")
    page.clock.fast_forward(9000)
    expect(page.locator("#saved")).to_have_text("Not saved")
    page.unroute("**/api/decide")
    expect_labelled(page, 1)

    Path(sidecar := f"{files['beach'][0]}.xmp").write_text("not XMP")
    Path("labels-tags.csv").write_text("mine")
    press(page, "f")
    page.click("text=Write sidecars")
    expect(page.locator("#sheet pre")).to_contain_text(sidecar)
    assert not page.locator("#sheet .good").count()
    page.click("text=Write tags")
    press(page, "Escape")
    expect(page.locator("#alerts")).to_contain_text("labels-tags.csv was edited")


def test_every_class_button_is_in_sight_and_a_small_window_scrolls(world, files, tab):
    world.open(names=("beach", "forest", "kitchen", *(f"a long name {n}" for n in range(8))))
    page = tab()
    shown(page, "Up next")
    assert page.locator("#chips button").count() == 12
    for each in (*page.locator("#chips button").all(), page.locator("#card-23")):
        expect(each).to_be_in_viewport(ratio=1)
    expect(page.locator("#chips")).to_contain_text("2 more")

    page.set_viewport_size({"width": 640, "height": 360})  # as at 200% zoom
    press(page, "n")
    expect(page.locator("#confirm")).to_contain_text("Show the rest")
    assert page.locator("#card-0").bounding_box()["height"] >= 100
    enter(page)
    expect(page.locator("#card-0")).not_to_be_in_viewport()
    assert not world.saved()
