"""Turns a Diffusion Forcing .ckpt or .safetensors into a workdir, running no code from the file.

--config.KEY=VALUE sets what the file cannot tell, such as data.window or data.name.
"""

import argparse
from pathlib import Path

from cct_jax._support.errors import exit_on_error
from cct_jax.cli.flags import parse_overrides


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("cct-import", description=__doc__, allow_abbrev=False)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--resolution", help="short for --config.data.resolution")
    flags, rest = parser.parse_known_args(argv)

    from cct_jax.importer.checkpoint import import_checkpoint
    from cct_jax.workdir import Workdir

    with exit_on_error():
        overrides = parse_overrides(rest)
        if flags.resolution:
            overrides.setdefault("data.resolution", flags.resolution)
        config = import_checkpoint(flags.checkpoint, Workdir(flags.workdir.expanduser()), overrides)
    sizes, data = config.model.unet, config.data
    print(
        f"Imported a U-Net of width {sizes.width}, multipliers {sizes.multipliers} and "
        f"{sizes.heads} heads of {sizes.head_dim} into {flags.workdir}\n"
        f"Schedule: {'as stored' if config.diffusion.alpha_bar else 'cosine, as none is stored'}\n"
        f"Clips: data.name={data.name} data.resolution={data.resolution} "
        f"data.window={data.window} data.context={data.context} data.frame_skip={data.frame_skip}"
    )


if __name__ == "__main__":
    main()
