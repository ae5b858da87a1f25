"""Times cct_jax, beside PyTorch where it is installed, and prints a Markdown table.

  python tools/benchmark.py --reference=diffusion-forcing --out=speed.json
  python tools/benchmark.py steps rollout --size=cpu --config.data.window=16
  python tools/benchmark.py kernel         the fused kernels against XLA, on a Hopper GPU
  python tools/benchmark.py traffic        bytes and launches on an H100, without one

--config.KEY=VALUE changes any setting of the chosen size.
"""

import argparse
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from cct_jax._support import files, settings
from cct_jax._support.errors import exit_on_error, require, require_choice, require_range
from cct_jax.cli.flags import parse_overrides
from cct_jax.config import RunConfig
from tools.benchmarks import cases, processes, table

FORMAT = 1
SECONDS = 1.0
WITHOUT_A_CARD = {"JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1"}


def benchmark(
    groups: Sequence[str] = (),
    size: str = "paper",
    changes: Mapping[str, Any] | None = None,
    reference: Path | None = None,
    only: str = "",
    seconds: float = SECONDS,
    jobs: int | None = None,
) -> dict[str, Any]:
    """The hardware, the settings and a row for each case whose name contains `only`.

    Each case has a process of its own, so that its peak memory is its own. `jobs` of them
    compile at once, and are then timed one at a time. One that fails gives a row with an
    `error`, and the rest go on.
    """
    require_choice("--size", size, cases.SIZES)
    require_range("--seconds", seconds, 0)
    jobs = processes.default_jobs() if jobs is None else jobs
    require_range("--jobs", jobs, 1)
    for group in groups:
        require_choice("a group", group, cases.GROUPS)
    require(
        reference is None or (reference / cases.REFERENCE_MODELS).is_dir(),
        f"--reference={reference} is not a Diffusion Forcing checkout: no {cases.REFERENCE_MODELS}",
    )
    chosen = cases.SIZES[size] | dict(changes or {})
    config = settings.replace(RunConfig(), chosen)
    require(config.data.name == "maze", "the benchmark runs on the built-in maze")
    planned = [
        (group, title, variant, case)
        for group in groups or cases.DEFAULT_GROUPS
        for title, variants in cases.GROUPS[group](reference).items()
        for variant, case in variants.items()
        if only in f"{title}: {variant}"
    ]
    require(planned, f"no case has {only!r} in its name")
    counting = "traffic" in groups
    require(not counting or len(groups) == 1, "traffic uses no device, so run it by itself")
    require(
        not counting or find_spec("jax_plugins"),
        'traffic needs JAX\'s CUDA compiler, though no card: pip install ".[cuda]"',
    )
    environment = WITHOUT_A_CARD if counting else {}

    hardware = processes.hardware(config, None if counting else seconds, environment)
    require("kernel" not in groups or not hardware["kernel_obstacle"], hardware["kernel_obstacle"])
    require(
        size != "paper" or hardware["device"] != "cpu" or counting,
        "--size=paper needs an accelerator, and JAX found none; use --size=cpu",
    )
    rows = [dict(zip(("group", "title", "variant"), names, strict=True)) for *names, _ in planned]
    chosen_cases = [case for *_, case in planned]
    for index, figures in processes.run(chosen_cases, config, seconds, jobs, environment):
        row = rows[index] = rows[index] | figures
        outcome = row.get("error") or row.get("seconds", "counted")
        print(f"{row['title']}: {row['variant']}: {outcome}", file=sys.stderr)
    return {"format": FORMAT, "hardware": hardware, "settings": chosen, "rows": rows}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "groups", nargs="*", help=f"{', '.join(cases.GROUPS)}; default: all but the last four"
    )
    parser.add_argument("--size", default="paper", help=", ".join(cases.SIZES))
    parser.add_argument("--reference", type=Path, help="a checkout of Diffusion Forcing")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows with this in the name")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="spent on timing a row")
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="rows that compile at once; default: as many as fit"
    )
    parser.add_argument("--out", type=Path, help="a JSON file for the same figures")
    flags, rest = parser.parse_known_args(argv)
    options = vars(flags)
    out = options.pop("out")
    with exit_on_error():
        results = benchmark(changes=parse_overrides(rest), **options)
        print(table.markdown(results))
        if out:
            files.write_json(out, results)
        failed = sum("error" in row for row in results["rows"])
        require(not failed, f"{failed} of {len(results['rows'])} rows failed")


if __name__ == "__main__":
    main()
