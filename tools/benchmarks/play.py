"""`cct-play` in Chromium, on the demo's model with random weights."""

import contextlib
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cct_jax._support.errors import require
from cct_jax._support.isolation import take_turn
from tools.benchmarks.measure import Bench, Figures

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
PRESSES = 30
# A frame counts as shown at the browser's next paint.
WATCH = """() => {
  window.shown = []; window.delays = []; let pressed = null;
  addEventListener("keydown", (event) => (pressed = event.timeStamp));
  addEventListener("frame", ({ detail }) => {
    shown.push(performance.now());
    if (pressed === null || detail[0] === 0) return;
    const since = pressed; pressed = null;
    requestAnimationFrame(() => delays.push(performance.now() - since));
  });
}"""


@contextlib.contextmanager
def played(workdir: Path, *flags: str) -> Iterator[Any]:
    """The page of the real command, once it shows its opening frame."""
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    require(chromium, "this needs chromium on PATH")
    command = [sys.executable, "-m", "cct_jax.cli.play", str(workdir), "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            said = next((line for line in server.stdout or () if line.startswith("Open ")), "")
            require(said, "cct-play did not start")
            with sync_playwright() as driver:
                page = driver.chromium.launch(executable_path=chromium, args=QUIET).new_page()
                page.goto(said.split()[1].rstrip(";"))
                page.locator("#status", has_not_text="Starting").wait_for()
                yield page
        finally:
            server.kill()


def frame(bench: Bench, fps: int) -> Figures:
    with _demo(bench) as page:
        page.fill("#fps", str(fps))
        page.wait_for_timeout(1000 * max(bench.seconds, 5))
        gaps = np.diff(page.evaluate("shown"))[10:] / 1000
    note = f"{1 / gaps.mean():.1f} a second; longest gap {1000 * gaps.max():.0f} ms"
    return {"seconds": gaps.mean(), "peak_bytes": None, "note": note}


def key(bench: Bench) -> Figures:
    with _demo(bench) as page:
        for wait in np.random.default_rng(0).uniform(150, 250, PRESSES):
            page.keyboard.press("ArrowLeft")
            page.wait_for_timeout(wait)
        delays = [delay / 1000 for delay in page.evaluate("delays")]
    note = f"longest of {len(delays)}: {1000 * max(delays):.0f} ms"
    return {"seconds": statistics.median(delays), "peak_bytes": None, "note": note}


@contextlib.contextmanager
def _demo(bench: Bench) -> Iterator[Any]:
    flags = ["--config=quickstart", f"--workdir={bench.folder}", "--config.train.steps=1"]
    subprocess.run([sys.executable, "-m", "cct_jax.main", *flags, "--mode=train"], check=True)
    take_turn()
    with played(bench.folder) as page:
        page.evaluate(WATCH)
        yield page
