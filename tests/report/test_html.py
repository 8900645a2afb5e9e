import html
import json
import os
import re
import shutil
import subprocess

import pytest

from tests.report.reports import AWKWARD, full_report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
# Uses the page as a reader would, and leaves what it saw in the page.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const look = () => ({ found: all("#found")[0].textContent, cards: all("figure").length, rows: all("tbody tr").length });
const seen = { opened: look(), elements: all("*").length, headings: all("h1, h2").map((each) => each.firstChild.textContent.trim()) };
seen.picture = all("figure:first-child svg").map((each) => [each.querySelectorAll("rect").length, each.querySelectorAll("path").length]);
seen.caption = all("figcaption")[0].firstChild.textContent;
seen.points = all("#curve circle").length;
all("#groups button")[0].click();
seen.more = look();
for (const query of ["BN999", "fuse_activation 999", "nowhere"]) {
  all("#search")[0].value = query;
  all("#search")[0].dispatchEvent(new Event("input"));
  seen[query] = look();
}
seen.images = document.images.length;
document.body.replaceChildren(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
</script></body>"""


def test_the_page_needs_no_other_file_and_holds_no_name_as_markup():
    assert not re.search(r"\b(src|href)=|url\(|@import", full_report().to_html())
    page = full_report(AWKWARD).to_html()
    assert "<img" not in page and page.count("</script>") == 2


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
def test_a_reader_can_browse_and_search_a_large_report(tmp_path):
    page = tmp_path / "report.html"
    page.write_text(full_report(AWKWARD, 1000).to_html().replace("</body>", READER), encoding="utf-8")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    arguments = [
        CHROMIUM,
        *FLAGS.split(),
        *as_root,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    dump = subprocess.run(arguments, capture_output=True, encoding="utf-8", check=True, timeout=180).stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", dump)[1]))
    assert seen["headings"][:5] == [
        "1.50x faster, same outputs",
        "Latency",
        "Time by op type",
        "Speed against error",
        "Rewrites",
    ]
    assert {"The tuner's decisions", "Findings: int8 layer", "Declined"} <= set(seen["headings"])
    assert seen["opened"]["found"] == "1,000" and seen["opened"]["cards"] < seen["more"]["cards"]
    assert seen["elements"] < 2000  # What keeps it quick to open.
    assert seen["picture"] == [[2, 1], [1, 0]] and seen["points"] == 3
    assert seen["BN999"] == {"found": "1 found", "cards": 1, "rows": 0}
    assert seen["fuse_activation 999"] == {"found": "0 found", "cards": 0, "rows": 1}
    assert seen["nowhere"] == {"found": "0 found", "cards": 0, "rows": 0}
    assert seen["caption"] == f"{AWKWARD}0" and seen["images"] == 0
