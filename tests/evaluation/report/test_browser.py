import shutil

import pytest

from cxrflow.evaluation.report.page import render

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")]

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
FIELDS = (
    "class model dataset recipe scope recipe_json note check detail advice column value rival "
    "metric network study part caption command library version"
)


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser.new_page()
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    def load(content):
        file = tmp_path / "report.html"
        file.write_text(render(content), encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    return load


def test_markup_in_any_text_is_shown_as_text(show, hostile):
    page = show(hostile)
    page.click("summary")
    shown = page.inner_text("main")
    assert page.locator("#scores tbody th").first.inner_text() == "<script>"
    for field in FIELDS.split():
        assert field + hostile.model.removeprefix("model") in shown
    assert page.title().startswith(hostile.model)
    assert page.locator("script, [onerror], [src=leak]").count() == 0
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize("name", ["typical", "crowded", "hostile"])
def test_every_image_decodes_and_nothing_else_is_requested(tab, show, request, name):
    requests, complaints = [], []
    listeners = {
        "request": lambda r: requests.append(r.url),
        "console": lambda m: complaints.append(m.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    page = show(request.getfixturevalue(name))
    widths = page.evaluate(
        "Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))"
    )
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert len(widths) > 24
    assert set(widths) <= {112, 224}
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert complaints == []


def test_the_policy_stops_a_script_or_a_file_added_to_the_page(show, bare, tmp_path):
    (tmp_path / "beside.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    page = show(bare)
    loaded = page.evaluate("""() => {
        const script = Object.assign(document.createElement("script"), {text: "window.ran = 1"});
        document.body.append(script);
        const image = Object.assign(new Image(), {src: "beside.svg"});
        return image.decode().then(() => true, () => false);
    }""")
    assert not loaded
    assert page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    "name", ["typical", "crowded", "bare", "hostile", "findings", "hostile_findings"]
)
def test_the_page_never_scrolls_sideways(show, request, name):
    page = show(request.getfixturevalue(name))
    for width in (1280, 768, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
