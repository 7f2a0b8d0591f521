"""The dashboard in Chromium, on a real fleet. Its screenshots are left in build/screenshots."""

import contextlib
import http.client
import json
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from astraray_ops.dashboard.questions import routes
from benchmarks.browser import launch_options
from tests.fleet.conftest import require
from tests.fleet.homes import REPOSITORY, until
from tests.fleet.probes import Probe, Traffic
from tests.pages import Page

HOSTILE = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    require(launch_options(), "Chromium")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright, playwright.chromium.launch(**launch_options()) as browser:
        yield browser


@pytest.fixture(scope="module")
def fleet(shared):
    shared.probe = Probe(shared.folder / "apps")
    shared.app = shared.probe.deploy(shared, scale={"clusters": 2})
    with Page(shared, "docs/dashboard.md", env={"DISPLAY": "", "BROWSER": "", "WAYLAND_DISPLAY": ""}) as page:
        log = page.start().log
    shared.link = until(lambda: re.search(r"http\S+", log.read_text()))[0]
    return shared


@contextlib.contextmanager
def opened(browser, link):
    """The page may raise no error, open no dialog, and ask nothing of any other address."""
    troubles, origin = [], link.partition("/#")[0]
    with browser.new_context(viewport={"width": 1280, "height": 860}) as context:
        page = context.new_page()
        page.on("pageerror", troubles.append)
        page.on("dialog", troubles.append)
        page.on("request", lambda it: origin in it.url or troubles.append(it.url))
        page.goto(link)
        yield page
        assert not troubles and not page.locator("main img[src=x], main b:text-is('bold')").count()


def shoot(page, name):
    page.screenshot(path=REPOSITORY / f"build/screenshots/{name}.png", full_page=True)


def test_the_fleet_an_apps_load_and_a_rollout_as_it_happens(browser, fleet):
    with opened(browser, fleet.link) as page, Traffic(fleet.app.call):
        main = page.locator("main")
        expect(main).to_contain_text("3 ready")
        assert "key" not in page.url
        shoot(page, "overview")
        page.get_by_role("link", name="probe", exact=True).first.click()
        expect(main).to_contain_text("2 of 2 clusters ready")
        for cluster in fleet.app.status().clusters:
            expect(main).to_contain_text(cluster.id.partition(".")[2])
        expect(main.locator("svg path[d*='L']").first).to_be_attached()

        fleet.probe.deploy(fleet, wait=False, scale={"clusters": 2}, env={"WARMUP": "slow"})
        expect(main).to_contain_text("Rolling out version 2")
        shoot(page, "rollout")
        fleet.probe.open("slow")
        expect(main).not_to_contain_text("Rolling out")
        page.get_by_role("link", name="Events").last.click()
        expect(main).to_contain_text("admin")
        shoot(page, "events")
        page.get_by_role("link", name="Nodes").click()
        expect(main.locator("tbody tr")).to_have_count(3)
        shoot(page, "nodes")


def test_a_request_can_be_tried_and_users_text_stays_text(browser, fleet):
    with opened(browser, fleet.link) as page:
        page.get_by_role("link", name="probe", exact=True).first.click()
        page.get_by_role("link", name="Try it").click()
        for order, shown in (
            (json.dumps({"echo": HOSTILE, "type": "text/html", "say": HOSTILE}), "answered"),
            (json.dumps({"raise": HOSTILE}), f"ValueError: {HOSTILE}"),
            ("{", "invalid input"),
        ):
            page.get_by_label("A JSON value").fill(order)
            page.get_by_role("button", name="Send").click()
            expect(page.locator(".result")).to_contain_text(shown)
            shoot(page, f"try-{shown[:5]}")
        page.get_by_role("link", name="Logs").click()
        expect(page.get_by_role("log")).to_contain_text(HOSTILE)
        shoot(page, "logs")
        page.evaluate("name => location.hash = '#/apps/' + encodeURIComponent(name)", HOSTILE)
        expect(page.locator("h1")).to_contain_text("onerror")


def test_it_shows_only_what_the_token_may_see(browser, fleet):
    token = fleet.cli("admin", "token", "create", "guest", "--role", "caller", "--app", "other").stdout
    fleet.cli("login", fleet.sdk.servers[0], "--name", "guest", input=token)
    with opened(browser, fleet.start("dashboard", "--no-open", "--fleet", "guest").stdout.readline().strip()) as page:
        expect(page.locator("main")).to_contain_text("Your token may not see this")
        expect(page.locator("[aria-busy]")).to_have_count(0)
        assert "probe" not in page.content()
        fleet.cli("admin", "token", "revoke", "guest")
        expect(page.get_by_role("alert")).to_contain_text("refuses your token")


def test_every_route_wants_the_key_from_a_page_of_our_own(fleet):
    def status(path, **headers):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(fleet.link).netloc)) as connection:
            connection.request("POST", path, headers=headers)
            return connection.getresponse().status

    key = {"Authorization": f"Bearer {fleet.link.partition('=')[2]}"}
    assert (status("/api/ListApps", **key), status("/api/Delete", **key)) == (200, 404)
    for path in (route.split()[1] for route in routes(None, None)):
        assert status(path) == status(path, Authorization=f"Bearer {fleet.gateway.token}") == 401
        assert status(path, Host="example.com", **key) == status(path, Origin="http://example.com", **key) == 403
