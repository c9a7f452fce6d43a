"""A headless browser for the tests of pages, and what it takes for a page to be readable.

A folder's conftest.py imports the fixtures that it needs.
"""

import base64
import io
import shutil

import pytest
from PIL import Image

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-pings"]
PHONE = 390
TABLET = 840  # about the least that gets the wide layout
DESKTOP = 1280
FIRST_SCREEN = 700  # what a phone of 390 by 844 shows between its browser's bars
SMALLEST_PIXELS = 11
PLOT_POINTS = 10  # the size of the plots' lettering

TEXT_BOXES = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const boxes = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (!node.data.trim() || !node.parentElement.checkVisibility()) continue;
    const range = document.createRange();
    range.selectNode(node);
    const {left, right} = range.getBoundingClientRect();
    const size = parseFloat(getComputedStyle(node.parentElement).fontSize);
    boxes.push({text: node.data, left, right, size});
  }
  return boxes;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # Without one on the PATH, this is the one that `playwright install chromium` fetched.
        path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


def note_troubles(page, troubles):
    """Add to `troubles` each error of the page, and all that it loads besides itself."""
    page.on("pageerror", troubles.append)
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request.url))


@pytest.fixture
def open_page(browser):
    """`open_page(path, width)` shows a file, which must raise no error and load nothing but itself."""
    troubles = []
    page = browser.new_page()
    note_troubles(page, troubles)

    def show(path, width=PHONE):
        page.set_viewport_size({"width": width, "height": FIRST_SCREEN})
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert not troubles


def assert_readable(page):
    """No text lies off the screen or is too small, and no plot is shrunk until its lettering is."""
    width = page.viewport_size["width"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    boxes = page.evaluate(TEXT_BOXES)
    assert boxes
    assert [box for box in boxes if box["left"] < 0 or box["right"] > width] == []
    assert [box for box in boxes if box["size"] < SMALLEST_PIXELS] == []
    for source, shown_width in page.evaluate(
        "[...document.images].map(each => [each.currentSrc, each.width])"
    ):
        picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
        inches = picture.width / picture.info["dpi"][0]
        assert PLOT_POINTS / 72 * shown_width / inches >= SMALLEST_PIXELS
