"""A page as Chromium shows it."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest


def in_browser(path, script):
    """What the script leaves in its variable `seen`. The page may refer to nothing outside itself."""
    if (browser := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not on the PATH")
    page = Path(path).read_text(encoding="utf-8")
    assert not re.search(r"(src|href)=.(?!data:|#)", page)
    probe = f'<script type="module">{script}\ndocument.title = JSON.stringify(seen);</script>'
    (probed := Path("page.html").resolve()).write_text(page.replace("</body>", probe + "</body>"), encoding="utf-8")
    off = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={probed.with_name('profile')}"]
    flags += [f"--disable-{name}" for name in off] + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run([browser, *flags, "--dump-dom", probed.as_uri()], capture_output=True, text=True, timeout=120)
    return json.loads(unescape(re.search("<title>(.*)</title>", dom.stdout)[1]))
