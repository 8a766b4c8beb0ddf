"""The status page in headless Chromium. With SCREENSHOTS=DIR, a screenshot of each state is saved in DIR."""

import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.observability.observers import HOSTILE_TEXT

OFFLINE_BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WIDTHS = {"desktop": 1120, "tablet": 768, "phone": 340}
MIN_TOUCH_TARGET_PIXELS = 44
PRICE = {"cache_hit": 0.1, "cache_miss": 1, "output": 2}
expect.set_options(timeout=30_000)

# Returns the text that overflows the viewport or overlaps other text.
FIND_CLIPPED_TEXT = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const boxes = [];
  while (walker.nextNode()) {
    const range = new Range();
    const text = walker.currentNode.data.trim();
    range.selectNode(walker.currentNode);
    for (const box of range.getClientRects()) if (text && box.width) boxes.push([text, box]);
  }
  const isOverlapping = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 2
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  return boxes.filter(([text, box]) => box.left < 0 || box.right > innerWidth
    || boxes.some(([otherText, other]) => otherText !== text && isOverlapping(box, other))).map(([text]) => text);
}"""
GET_COPY_BUTTON_SIZES = "[...document.querySelectorAll('.copy')].flatMap(node => [node.offsetWidth, node.offsetHeight])"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_BROWSER_FLAGS)


@pytest.fixture
def page(browser):
    """A script error, a dialog or a violation of the content security policy fails the test."""
    page = browser.new_page()
    errors = []
    page.on("pageerror", errors.append)
    page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "ERR_CONNECTION" in message.text or errors.append(message.text))
    yield page
    page.close()
    assert not errors


def send_traffic(guard):
    for scenario in ("ok",) * 24 + ("busy,ok", "busy", "length", "content_filter", "unknown_reason", "http_402"):
        guard.post_completion(scenario=scenario)
    guard.post_completion(scenario="drop", stream=True, headers={"x-finish-guard-client": "support-chat"})
    guard.post_completion(
        scenario="length", profile="allow-length", headers={"x-finish-guard-client": "<b>" + "a" * 200}
    )
    guard.post_completion(scenario="busy,bad_json,ok", json_mode=True, headers={"x-request-id": "invoice-17"})
    guard.post_completion(
        scenario="length_reasoning", model=HOSTILE_TEXT + "m" * 200, headers={"x-request-id": "i" * 128}
    )


@pytest.mark.parametrize("state", ["empty", "enforcing", "monitoring", "failing", "search"])
def test_page_fits_every_width_in_both_color_schemes(page, start_proxy, state):
    guard = start_proxy(policy={"enforce": state != "monitoring"}, prices={"deepseek-flash": PRICE})
    if state != "empty":
        send_traffic(guard)
    if state == "failing":
        for _ in range(40):
            guard.post_completion(scenario="http_402")
    query = "?request_id=i" if state == "search" else ""
    page.goto(f"{guard.url}/status{query}")
    assert (page.locator("tbody tr").count() > 0) == (state != "empty")

    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        background_red = page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (background_red > 128) == (scheme == "light")
        for device, width in WIDTHS.items():
            page.set_viewport_size({"width": width, "height": 800})
            if output_directory := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(output_directory, f"{state}-{scheme}-{device}.png"), full_page=True)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, device
            assert page.evaluate(FIND_CLIPPED_TEXT) == [], device


def test_page_refreshes_under_a_root_path_and_requests_no_other_url(page, deepseek, start_proxy):
    guard = start_proxy(server={"root_path": "/llm"})
    requested_urls = set()
    url = f"{guard.url}/llm/status"
    page.on("request", lambda request: requested_urls.add(request.url))
    page.goto(url)
    page.get_by_role("link", name="5m").click()
    expect(page.locator("h2")).to_have_text("No requests have ended")

    response = guard.post_completion(scenario="length", model=HOSTILE_TEXT)

    expect(page.locator("h2")).to_have_text("1 bad completion rejected")
    expect(page.locator("#recent .id code")).to_have_text(response.headers["x-request-id"])
    expect(page.locator("#recent .request")).to_contain_text('<img src=x onerror="alert(1)">')
    expect(page.locator("nav [aria-current]")).to_have_text("5m")
    assert requested_urls == {url, f"{url}?last=5m"}
    assert len(deepseek.requests) == 1  # No favicon request was forwarded.


def wait_for_refresh(page):
    for _ in range(2):  # The second fetch starts only after the first response was processed.
        page.wait_for_event("requestfinished")


def test_request_id_is_found_and_copied_with_only_the_keyboard(page, guard):
    request_id = guard.post_completion(scenario="busy,length").headers["x-request-id"]
    for _ in range(50):
        guard.post_completion(scenario="content_filter")
    page.goto(f"{guard.url}/status")
    expect(page.get_by_text(request_id)).to_have_count(0)

    page.keyboard.press("Tab")
    page.keyboard.type(request_id[:8])
    wait_for_refresh(page)  # The refresh must not change the partially typed id.
    page.keyboard.type(f"{request_id[8:12]}\n")
    expect(page.locator(".match .error code")).to_have_text(["insufficient_system_resource", "output_truncated"])

    for _ in range(6):  # Skips the search box, the three time windows and the link to the overview.
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(":focus")).to_have_text("Copied")
    page.get_by_role("searchbox").fill("")
    page.keyboard.press("ControlOrMeta+V")
    expect(page.get_by_role("searchbox")).to_have_value(request_id)


def test_time_window_link_keeps_the_app_filter(page, guard):
    guard.post_completion(scenario="length", headers={"x-finish-guard-client": "a&b <c>"})
    guard.post_completion(scenario="http_402")
    page.goto(f"{guard.url}/status")
    page.get_by_role("link", name="a&b <c>").click()
    page.get_by_role("link", name="5m").click()

    expect(page.locator("nav [aria-current]")).to_have_text("5m")
    expect(page.locator("h2")).to_have_text("1 bad completion rejected")


def test_request_id_links_to_the_attempts(page, guard):
    guard.post_completion(scenario="busy,ok", headers={"x-request-id": "a&b=c#d+e"})
    page.goto(f"{guard.url}/status?last=5m")
    page.get_by_role("link", name="a&b=c#d+e").click()
    expect(page.locator(".match .step")).to_have_text(["1. first", "2. retry"])

    page.get_by_role("link", name="Back to the overview").click()
    expect(page.locator("nav [aria-current]")).to_have_text("5m")


@pytest.mark.parametrize(
    ("link", "query"), [("24h", "last=24h"), ("r-1", "request_id=r-1&last=1h")], ids=["header", "main"]
)
def test_refresh_during_a_click_does_not_cancel_the_click(page, guard, link, query):
    guard.post_completion(scenario="length", headers={"x-request-id": "r-1"})
    page.goto(f"{guard.url}/status")
    page.get_by_role("link", name=link).hover()
    page.mouse.down()
    wait_for_refresh(page)
    page.mouse.up()

    expect(page).to_have_url(f"{guard.url}/status?{query}")


def test_banner_shows_the_age_of_a_paused_or_stale_page_at_any_scroll_offset(page, start_proxy):
    guard = start_proxy()
    banner = page.locator("#stale")
    send_traffic(guard)
    page.goto(f"{guard.url}/status")
    expect(banner).to_be_hidden()

    page.locator("footer span").last.click(click_count=3)
    expect(banner).to_have_text(re.compile(r"Paused .* are \d+ s old"))
    expect(banner).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("Enforcing", exact=True)).to_be_hidden()
    assert page.evaluate("scrollY") > 500
    if output_directory := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(output_directory, "paused.png"))

    guard.server.should_exit = True
    expect(banner).to_have_text(re.compile(r"Not updating: the proxy does not respond. .* are \d+ s old"))
    start_proxy(server={"port": guard.port}, policy={"enforce": False})
    expect(banner).to_contain_text("Paused")
    assert page.evaluate("getSelection().toString()").startswith("This process only")

    page.keyboard.press("Escape")
    expect(page.locator("h2")).to_have_text("No requests have ended")
    expect(page.get_by_text("Monitoring only")).to_be_visible()
    expect(banner).to_be_hidden()


def test_banner_appears_after_a_suspend_before_a_fetch_fails(page, guard):
    page.goto(f"{guard.url}/status")
    page.route("**/status", lambda route: None)  # The fetch never completes.
    page.wait_for_event("request")
    page.evaluate("const now = Date.now; Date.now = () => now() + 3 * 3600 * 1000")

    expect(page.locator("#stale")).to_have_text(re.compile("Not updating.* are 3 h old"))


@pytest.mark.parametrize("path", ["/llm/", "/llm/status/"], ids=["root", "trailing_slash"])
def test_browser_with_a_client_key_loads_and_refreshes_the_page(browser, start_proxy, path):
    guard = start_proxy(server={"root_path": "/llm"}, auth={"client_keys": {"team": "key-1"}})
    with browser.new_page(http_credentials={"username": "anyone", "password": "key-1"}) as page:
        page.goto(guard.url + path)
        expect(page).to_have_url(f"{guard.url}/llm/status")
        expect(page.locator(".snippet code")).to_have_text(f"{guard.url}/llm/v1")

        guard.post_completion(scenario="length", headers={"authorization": "Bearer key-1"})
        expect(page.locator("#recent .request")).to_contain_text("team")


@pytest.mark.parametrize(
    ("scenario", "label", "expected_pattern"),
    [
        pytest.param("drop", "the base URL", r"http://127\.0\.0\.1:\d+/p/[\w,-]+/v1", id="base_url"),
        pytest.param("http_503", "the settings", r"\[+\w+\]+\n\w+ = .+", id="toml"),
    ],
)
def test_copy_buttons_work_on_a_touch_screen(browser, guard, scenario, label, expected_pattern):
    guard.post_completion(scenario=scenario, stream=True)
    options = {"viewport": {"width": 360, "height": 800}, "has_touch": True, "permissions": ["clipboard-read"]}
    with browser.new_page(**options) as page:
        page.goto(f"{guard.url}/status")
        sizes = page.evaluate(GET_COPY_BUTTON_SIZES)
        page.get_by_role("button", name=f"Copy {label}").first.tap()

        assert min(sizes) >= MIN_TOUCH_TARGET_PIXELS
        assert re.fullmatch(expected_pattern, page.evaluate("navigator.clipboard.readText()"), re.DOTALL)


def test_sort_order_persists_across_time_windows(page, guard):
    guard.post_completion(scenario="length", headers={"x-finish-guard-client": "wasteful"})
    for _ in range(2):
        guard.post_completion(scenario="http_400", headers={"x-finish-guard-client": "failing"})
    page.goto(f"{guard.url}/status")
    expect(page.locator("#apps td:first-child")).to_have_text(["wasteful", "failing"])

    page.get_by_role("link", name="Sort by lost").click()
    page.get_by_role("link", name="5m").click()
    expect(page.locator("nav [aria-current]")).to_have_text("5m")
    expect(page.locator("#apps td:first-child")).to_have_text(["failing", "wasteful"])
