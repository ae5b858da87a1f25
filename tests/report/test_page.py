import shutil

import numpy as np
import pytest
from PIL import Image

from cct_jax import save_video
from cct_jax.report.draw import animation, figures
from cct_jax.report.draw.page import Page
from cct_jax.report.draw.tables import Number, Table
from tests.report.helpers import Html

NAME = r'_<script>alert("x")</script> $\notacommand$ {{ 7 * 7 }}'


def test_a_page_is_self_contained_and_names_stay_text(tmp_path):
    page = Page(tmp_path, NAME, NAME)
    page.section(NAME)
    page.notice(NAME)
    page.table("scores", NAME, NAME, Table([NAME, "FVD"], [[NAME, Number(1.0)]]))
    series = [figures.Series(label, [1, 2], [3, 4]) for label in (NAME, "other")]
    figure = figures.line_figure([figures.Panel(series, "x", "y", NAME)])
    page.figure("curve", NAME, NAME, figure)
    page.rollouts("clips", NAME, NAME, {NAME: [np.zeros((2, 4, 4, 3), np.uint8)]}, 1, [NAME])
    page.details("Settings", {"data": {"path": NAME}})
    html = Html(page.write().path)

    assert "script" not in html.tags
    assert html.text.count(NAME) == 17
    assert html.tags.count("img") == 2
    assert all(address.startswith(("data:", "#")) for address in html.addresses)
    assert [text.get_text() for text in figure.legends[0].texts] == [NAME, "other"]
    saved = " ".join(sorted(path.name for path in (tmp_path / "report").iterdir()))
    assert saved == "clips.webp curve.pdf curve.png scores.csv scores.md scores.tex"
    assert (tmp_path / "report/curve.pdf").read_bytes().startswith(b"%PDF")


def test_an_animation_plays_every_frame_of_every_clip_in_order(tmp_path):
    rising = np.broadcast_to(np.uint8([0, 100, 200])[:, None, None, None], (3, 8, 8, 3))
    save_video(tmp_path / "clips.webp", animation.side_by_side([[rising], [rising[::-1]]], 1))
    seen = []
    with Image.open(tmp_path / "clips.webp") as image:
        for frame in range(image.n_frames):
            image.seek(frame)
            seen.append(np.asarray(image.convert("L"))[[40, 40 + animation.TILE], 40])
        assert image.info["loop"] == 0
    np.testing.assert_allclose(seen, [[0, 200], [100, 100], [200, 0]], atol=4)


def test_the_influence_map_tells_the_faintest_leak_from_none():
    causal = np.tril(np.ones((4, 4)))
    matrices = {"causal": causal, "leaky": causal + 1e-30, "untrained": 0 * causal}
    images = [axes.images[0] for axes in figures.influence_figure(matrices).axes[:3]]
    white = [(image.to_rgba(image.get_array()) == 1).all(-1) for image in images]
    np.testing.assert_array_equal(white, [matrix == 0 for matrix in matrices.values()])


@pytest.mark.parametrize("listed", [True, False])
def test_a_report_removes_its_earlier_files_and_none_of_the_users(tmp_path, listed):
    def report(*names):
        page = Page(tmp_path, "", "")
        for name in names:
            page.table(name, "", "", Table(["FVD"], [[Number(1.0)]]))
        page.write()

    report("effects", "table_1")
    if not listed:  # as an earlier release left it
        (tmp_path / ".report.json").unlink()
    mine = ["effects_notes.md", "table_2.tex", "kept.csv"]
    for name in mine:
        shutil.copy(tmp_path / "report/effects.csv", tmp_path / "report" / name)
    report("table_1")
    left = {path.name for path in (tmp_path / "report").iterdir()}
    assert left == {*mine, "table_1.csv", "table_1.md", "table_1.tex"}
