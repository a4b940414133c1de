import pytest

from fedcore import events, open_run
from tests.adapters.dashboard.browser import CHROMIUM, DRIVER, chromium
from tests.adapters.dashboard.runs import MARKUP, TOKEN, forged, played, troubled_run, watching

pytestmark = pytest.mark.skipif(
    not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver on the PATH"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


def visit(browser, client):
    browser.open(str(client.base_url.copy_with(username="watch", password=TOKEN)))


def test_a_run_appears_as_it_happens_with_its_text_as_text(browser, tmp_path):
    with watching(tmp_path / "run") as client:
        visit(browser, client)
        browser.wait_for("#state", "waiting")
        store = troubled_run(tmp_path / "run").store
        browser.wait_for("#state", "completed")
        assert browser.console() == []
        fetched = browser.value("performance.getEntriesByType('resource').map((r) => r.name)")
    assert {name.partition("?")[0] for name in fetched} == {f"{client.base_url}summary"}
    assert browser.texts("#timeline .client") == ["<script>", "a", "b", "spoiled"]
    assert browser.texts("#timeline .failed") == [f"ValueError: {MARKUP}"]
    assert browser.texts("#timeline .rejected") == [store.last(events.UpdateRejected).reason] * 3
    assert MARKUP in browser.texts(".charts h2")
    assert browser.texts("#warnings td:last-child") == [each.message for each in store.warnings()]
    assert len(store.warnings()) == 3
    assert browser.value("[window.ran, document.images.length, document.scripts.length]") == [
        None,
        0,
        1,
    ]
    rounds, accuracy, accepted, left_out, _ = browser.texts("#tiles b")
    assert (rounds, accepted, left_out) == ("3 / 3", "8", "4")
    assert float(accuracy) == pytest.approx(store.find_metric("accuracy", 3), abs=1e-4)
    browser.wait_for("#state", "offline")


def test_an_abandoned_attempt_leaves_the_open_page(browser, tmp_path):
    with forged(tmp_path) as log, watching(tmp_path) as client:
        log.commit(*played(2, {"ghost": 1}, loss=1.0), events.UpdateRejected("ghost", "", round=3))
        visit(browser, client)
        browser.wait_for("#timeline", "ghost")
        log.abandon_after(1)
        browser.wait_for("#tiles b", "1 / 10,000")
        assert "ghost" not in browser.texts("main")[0]


def test_ten_thousand_rounds_make_a_small_page_that_zooms(browser, long_run):
    with watching(long_run) as client:
        visit(browser, client)
        browser.wait_for("#state", "completed")
        assert browser.value("document.querySelectorAll('*').length") < 1500
        assert "ε = 2.5" in browser.texts("#tiles b")
        assert len(browser.texts("#timeline .straggled")) == 10
        widths = "['.straggled', '.accepted'].map((s) => timeline.querySelector(s).offsetWidth)"
        slow, usual = browser.value(widths)
        assert slow / usual == pytest.approx(4 / 1.2, rel=0.1)

        browser.drag("#earlier")
        browser.wait_for("#timeline .heading", "9,981")
        browser.drag("#charts svg", 0.4, 0.6)
        browser.wait_for("#unzoom:not([hidden])", "Show all")
        words = browser.texts("#range")[0].replace(",", "").replace(".", "").split()
        assert 2000 < int(words[1]) < int(words[3]) < 7000
        assert browser.texts("#timeline .heading b")[-1] == f"{int(words[3]):,}"
        assert browser.console() == []


def test_a_browser_reads_the_stream_once_and_then_stops_reconnecting(browser, finished):
    script = """new Promise((resolve) => {
        const source = new EventSource(arguments[0]), ids = [];
        source.onmessage = (message) => ids.push(Number(message.lastEventId));
        source.onerror = () => source.readyState === EventSource.CLOSED && resolve(ids);
    })"""
    with watching(finished) as client, open_run(finished) as store:
        visit(browser, client)
        ids = browser.value(script, f"{client.base_url}events?kind=RoundCompleted")
        assert ids == [event.seq for event in store.events(events.RoundCompleted)]
