"""The page and the notebook's fragment in headless Chromium, served from this process."""

import json
import os
import shutil
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pages import Document, overflow

from mlxnan.report.page import as_fragment, as_page

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(BROWSER is None, reason="needs Chromium")]

# Were any of it markup, it would ask the test's own server for a file.
HOSTILE = "\"></title></style><img src=/img><script>fetch('/script')</script>" + "long" * 30
OTHERS = (
    '<h1>a</h1><p class="dim nan card">b</p><code>c</code><mark>d</mark><svg><rect/></svg>'
    "<dl><dt>e</dt></dl><details><summary>f</summary></details>"
)
# The notebook has no policy, so there only the escaping keeps a name from acting.
HOST = """<!doctype html><link rel=icon href="data:,">
<iframe id=phone width=340 src=page.html></iframe><iframe id=notebook src=notebook.html></iframe>
<iframe id=bare src=bare.html></iframe><img src=/control><pre></pre>
<script>
const all = (frame, selector) => [...frame.contentDocument.querySelectorAll(selector)];
const styles = frame => all(frame, "aside *").map(element => {
  const style = getComputedStyle(element);
  return [...style].map(name => `${name}: ${style.getPropertyValue(name)}`).join();
});
onload = () => {
  const both = [phone, notebook];
  all(phone, "details").forEach(details => details.open = true);
  const root = phone.contentDocument.documentElement;
  const look = getComputedStyle(all(phone, "article")[0]);
  document.querySelector("pre").textContent = JSON.stringify({
    requests: both.flatMap(f => f.contentWindow.performance.getEntriesByType("resource")),
    active: both.flatMap(frame => all(frame, "script, img")).length,
    headlines: both.map(frame => all(frame, "article h1")[0].textContent),
    sideways: root.scrollWidth - root.clientWidth,
    colours: [look.backgroundColor, look.color],
    bars: all(phone, "rect.activation").map(bar => bar.getBoundingClientRect().width),
    leaks: styles(notebook).filter((style, i) => style != styles(bare)[i]).length,
  });
};
</script>
"""


@pytest.fixture
def server(tmp_path):
    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            served.paths.add(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as served:
        served.paths = set()
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield served
        served.shutdown()


def rendered(url, profile, is_dark):
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"--blink-settings=preferredColorScheme={0 if is_dark else 1}",
        f"--user-data-dir={profile}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [BROWSER, *flags, "--dump-dom", url]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.parametrize("is_dark", [False, True], ids=["light", "dark"])
def test_the_page_asks_for_nothing_fits_a_phone_and_leaves_a_notebook_alone(
    tmp_path, server, is_dark
):
    report = overflow(tmp_path, HOSTILE, HOSTILE, "<img src=file>.py")
    bare = f'<!doctype html><meta charset=utf-8><aside style="width: 99px">{OTHERS}</aside>'
    files = {"page": as_page(report), "bare": bare, "notebook": bare + as_fragment(report)}
    for name, html in (files | {"host": HOST}).items():
        (tmp_path / f"{name}.html").write_text(html, encoding="utf-8")
    url = f"http://127.0.0.1:{server.server_port}/host.html"
    dom = rendered(url, tmp_path / "profile", is_dark)
    seen = json.loads(Document(dom[dom.index("<pre>") : dom.index("<script>")]).texts("pre")[0])

    assert server.paths == {"/control", *(f"/{name}.html" for name in (*files, "host"))}
    assert (seen["requests"], seen["active"]) == ([], 0)
    assert HOSTILE in report.headline and seen["headlines"] == [report.headline] * 2
    assert (seen["sideways"], seen["leaks"]) == (0, 0)
    assert seen["bars"] and min(seen["bars"]) > 5
    paper, ink = (int(colour[4:].split(",")[0]) for colour in seen["colours"])
    assert (ink - paper if is_dark else paper - ink) > 180
