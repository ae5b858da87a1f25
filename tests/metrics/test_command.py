import json
import subprocess
import sys

import numpy as np
import pytest

from cct_jax.cli.score import main
from tests.metrics.helpers import noise, save_clips

GENERATED, REAL = noise(2, 3, 6, 12, 12)


@pytest.fixture
def folders(tmp_path):
    generated = save_clips(tmp_path / "a", GENERATED, "sample_{}.npy")
    return [f"--generated={generated}", f"--real={save_clips(tmp_path / 'b', REAL)}"]


def test_scores_are_printed_and_written(folders, tmp_path, capsys):
    out = tmp_path / "new" / "scores.json"
    main([*folders, "--context=1", "--frames=5", "--metrics=psnr_pooled,jedi", f"--out={out}"])
    scores = json.loads(out.read_text())
    expected = -10 * np.log10(np.mean((GENERATED[:, 1:5] / 255 - REAL[:, 1:5] / 255) ** 2))
    assert scores["psnr_pooled"]["value"] == pytest.approx(expected, 1e-5)
    assert (scores["protocol"]["frames"], scores["protocol"]["context"]) == (4, 1)
    printed = capsys.readouterr().out
    assert f"{expected:.3f} [" in printed
    assert "jedi not computed" in printed
    assert "floor absent" in printed


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--metrics=fid", "choose from fvd"),
        ("--metrics=fvd", "no metric could be computed"),
        ("--segment=0", "at least 1"),
        ("--batch-frames=many", "must be of type int"),
        ("--jedi_resolution=100", "multiple of 16"),
        ("--reference={}/b", "repeats 3 of the real"),
        ("--real={}/nowhere", "does not exist"),
        ("--out={}/b/00000.npy", "must end in .json"),
        ("--out={}/b/00000.npy/scores.json", "cannot be written"),
        ("--features={}/b/features.npz", "outside --real"),
    ],
)
def test_mistakes_get_one_message(folders, tmp_path, flag, message):
    with pytest.raises(SystemExit, match=f"error: .*{message}"):
        main([*folders, flag.format(tmp_path)])


def test_context_that_was_not_declared_is_refused(folders, tmp_path, capsys):
    copied = save_clips(tmp_path / "c", np.concatenate([REAL[:, :2], GENERATED[:, 2:]], axis=1))
    arguments = [*folders, f"--generated={copied}", "--metrics=psnr"]
    with pytest.raises(SystemExit, match="--context=2"):
        main(arguments)
    main([*arguments, "--context=0"])
    assert "6 frames scored" in capsys.readouterr().out


def test_folders_that_would_pair_wrongly_are_refused(folders, tmp_path, capsys):
    shifted = save_clips(tmp_path / "c", GENERATED)
    (shifted / "00001.npy").rename(shifted / "00003.npy")
    arguments = [*folders, f"--generated={shifted}", "--metrics=psnr"]
    with pytest.raises(SystemExit, match="generated 00003 and real 00001 have no one partner"):
        main(arguments)
    main([*arguments, "--pairing=order"])
    assert "3 clips" in capsys.readouterr().out


def test_a_range_is_given_printed_and_stored(folders, tmp_path, capsys):
    halves, out = save_clips(tmp_path / "c", REAL / 255 - 0.5), tmp_path / "scores.json"
    (halves / "notes.txt").write_text("from VideoGPT's loader")
    flags = "--generated-range=-0.5..0.5", "--metrics=psnr", f"--out={out}"
    main([*folders, f"--generated={halves}", *flags])
    scores, printed = json.loads(out.read_text()), capsys.readouterr().out
    assert scores["psnr"]["value"] == 100
    assert scores["protocol"]["ranges"] == {"generated": [-0.5, 0.5]}
    assert "generated was read in the range -0.5..0.5" in printed
    assert "generated holds 1 file besides its clips" in printed


def test_help_needs_no_heavy_package():
    code = "import sys, cct_jax.cli.score as s; s._parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"jax", "flax", "scipy", "torch"} & set(loaded)


def score_samples(samples, out, *flags):
    folders = [f"--{name}={samples / 'rollouts' / name}" for name in ("generated", "real")]
    main([*folders, "--context=4", f"--out={out}", *flags])
    return json.loads(out.read_text())


@pytest.mark.slow
def test_the_context_of_the_sample_rollouts_is_found(samples):
    with pytest.raises(SystemExit, match="--context=4"):
        main([f"--{name}={samples / 'rollouts' / name}" for name in ("generated", "real")])


@pytest.mark.slow
def test_pixel_scores_of_the_sample_rollouts(samples, real_weights, tmp_path):
    expected = {"psnr": 11.076, "psnr_pooled": 10.481, "ssim": 0.2866, "ssim_signed": 0.1286}
    metrics = f"--metrics=lpips,{','.join(expected)}"
    scores = score_samples(samples, tmp_path / "a.json", metrics, "--batch-frames=100")
    assert {name: scores[name]["value"] for name in expected} == pytest.approx(expected, 5e-4)
    assert scores["lpips"]["value"] == pytest.approx(0.5041, 0.02)  # the figure before H.264


@pytest.mark.exhaustive
def test_fvd_of_the_sample_rollouts(samples, real_weights, tmp_path):
    fvd = score_samples(samples, tmp_path / "a.json", "--metrics=fvd")["fvd"]
    assert fvd["value"] == pytest.approx(633.49, 5e-3)
    assert fvd["segments"][0]["value"] == pytest.approx(936.76, 5e-3)
    flags = "--metrics=fvd", "--frames=36", "--batch-frames=96"
    first = score_samples(samples, tmp_path / "b.json", *flags)["fvd"]
    assert first["value"] == pytest.approx(fvd["segments"][0]["value"], 1e-5)
