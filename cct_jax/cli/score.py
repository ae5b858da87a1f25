"""`cct-score`: scores any two folders of clips."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from cct_jax._support import settings
from cct_jax._support.errors import CctError, exit_on_error, require, require_range
from cct_jax._support.files import write_json
from cct_jax.metrics.config import PAIRINGS, EvalConfig
from cct_jax.metrics.table import METRICS, metrics_among

SETS = ("generated", "real", "reference")
SETTINGS = {
    "metrics": f"all, or some of {', '.join(METRICS)}, or your own as module:Name",
    "horizons": "score the first N frames, for each N",
    "segment": "frames in a segment; drift is the last segment minus the first",
    "resamples": "bootstrap draws behind each interval",
    "batch_frames": "frames per device and call; lower it if memory runs out",
    "jedi_resolution": "size that V-JEPA sees; 0 keeps the clips' own",
    "dinov2_resolution": "size that DINOv2 sees",
}


def main(argv: list[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    with exit_on_error():
        scores = _score(options)
        if all(scores[name]["value"] is None for name in metrics_among(scores)):
            raise CctError("no metric could be computed")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cct-score",
        description="Scores generated clips against real ones, which pair up by name. "
        "A set of clips is a folder of videos, arrays or image folders, or one array file.",
        epilog="Weights are downloaded once. CCT_WEIGHTS_DIR names a folder of files to use "
        "instead, and CCT_OFFLINE=1 forbids downloads.",
    )
    add = parser.add_argument
    add("--generated", type=Path, required=True, metavar="DIR")
    add("--real", type=Path, required=True, metavar="DIR")
    add("--reference", type=Path, metavar="DIR", help="other real clips, for the floor")
    add("--context", type=int, metavar="N", help="leading frames to leave out, if any")
    add("--frames", type=int, metavar="N", help="read N frames of each clip, context included")
    add("--resolution", type=int, metavar="N", help="crop to a square and resize to NxN first")
    add("--pairing", choices=PAIRINGS, default="names", help="how clips pair up (default: names)")
    add("--any-rate", action="store_true", help="match frames one to one at unequal frame rates")
    add(
        "--recordings",
        type=lambda names: [name.strip() for name in names.split(",")],
        metavar="A,A,B",
        help="the recording that each real clip was cut from, in the order of the clips' names",
    )
    for name in SETS:
        add(f"--{name}-range", metavar="LOW..HIGH", help="black and white in its arrays, as =-1..1")
    add("--out", type=Path, metavar="FILE.json", help="write the scores, curves and protocol")
    add("--features", type=Path, metavar="FILE.npz", help="write the per-clip measurements")
    for name, text in SETTINGS.items():
        default = getattr(EvalConfig, name)
        is_list = isinstance(default, tuple)
        shown = ",".join(map(str, default)) if is_list else default
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        add(*flags, metavar="A,B" if is_list else "N", help=f"{text} (default: {shown})")
    return parser


def _score(options: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in SETTINGS if (value := getattr(options, name)) is not None}
    if given.get("metrics") == "all":
        given["metrics"] = tuple(METRICS)
    config = settings.build(EvalConfig, given)
    require(config.metrics, "--metrics names no metric")
    for name, most in (("frames", sys.maxsize), ("resolution", 4096)):
        if getattr(options, name) is not None:
            require_range(f"--{name}", getattr(options, name), 1, most)
    _require_writable(options.out, ".json")
    _require_writable(options.features, ".npz")
    inputs = {name: getattr(options, name) for name in SETS}
    if options.features:
        for name, path in inputs.items():
            inside = path and options.features.resolve().is_relative_to(path.resolve())
            require(not inside, f"--features must lie outside --{name}, where .npz is a clip")

    from cct_jax.metrics.clips import ClipSet
    from cct_jax.metrics.comparison import overlap
    from cct_jax.metrics.scoring import score
    from cct_jax.metrics.summary import summary

    sets = {
        name: ClipSet(
            path, name, options.resolution, options.frames, vars(options)[f"{name}_range"]
        )
        for name, path in inputs.items()
        if path
    }
    if "reference" in sets and (problem := overlap(sets["reference"], sets["real"])):
        raise CctError(problem)
    scores = score(
        sets["generated"],
        sets["real"],
        reference=sets.get("reference"),
        context=options.context,
        config=config,
        features_path=options.features,
        pairing=options.pairing,
        any_rate=options.any_rate,
        recordings=options.recordings,
    )
    print(summary(scores))
    if options.out:
        write_json(options.out, scores)
    return scores


def _require_writable(path: Path | None, suffix: str) -> None:
    """Checked first, since scoring can take hours."""
    if path is not None:
        require(path.suffix.lower() == suffix, f"{path} must end in {suffix}")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        can_write = folder.is_dir() and os.access(folder, os.W_OK) and not path.is_dir()
        require(can_write, f"{path} cannot be written")


if __name__ == "__main__":
    main()
