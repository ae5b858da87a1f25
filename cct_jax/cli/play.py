"""Serves a page on which the keyboard drives a trained model.

--config.rollout.KEY=VALUE changes how it samples, and rollout.video gives the opening clip.
"""

import argparse
from pathlib import Path

from cct_jax._support.errors import CctError, exit_on_error, require, require_range
from cct_jax.cli.flags import parse_overrides

PORT = 8765


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("cct-play", description=__doc__, allow_abbrev=False)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--port", type=int, default=PORT, help=f"default {PORT}; 0 takes any")
    flags, rest = parser.parse_known_args(argv)
    with exit_on_error():
        require_range("--port", flags.port, 0, 65535)
        overrides = parse_overrides(rest)
        for key in overrides:
            require(
                key.startswith("rollout."), f"cct-play changes only rollout settings, not {key}"
            )
        _serve(flags.workdir.expanduser(), flags.port, overrides)


def _serve(folder: Path, port: int, overrides: dict[str, str]) -> None:
    from cct_jax import runtime
    from cct_jax.inference.run import load
    from cct_jax.play.controls import controls_for
    from cct_jax.play.game import Game
    from cct_jax.play.openings import openings_of
    from cct_jax.play.server import HOSTS, open_server
    from cct_jax.workdir import Workdir

    runtime.use_compilation_cache()
    run = load(folder, None, **{key.removeprefix("rollout."): v for key, v in overrides.items()})
    openings = openings_of(run.config, Workdir(folder))
    try:
        server = open_server(run, openings, f"{folder.resolve().name}, step {run.step:,}", port)
    except OSError as error:
        raise CctError(f"cannot listen on port {port} ({error}); choose another --port") from error
    with server:
        print("Compiling the model", flush=True)
        trial = Game(run, openings)
        trial.reset()
        trial.step(controls_for(run.model.actions, run.config)["rest"] or [0])
        address = f"http://{HOSTS[0]}:{server.socket.getsockname()[1]}/"
        print(f"Open {address}; Ctrl-C stops the server", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
