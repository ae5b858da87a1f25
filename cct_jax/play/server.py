"""Serves the page on loopback. All else goes over one WebSocket, with an answer to each message."""

import json
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import Server, ServerConnection, serve

from cct_jax._support.errors import CctError, InputError
from cct_jax.data.video.pixels import Frame
from cct_jax.inference.run import Run
from cct_jax.play.controls import controls_for
from cct_jax.play.game import Game
from cct_jax.play.openings import Opening

HOSTS = ("127.0.0.1", "localhost")
FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
MAX_MESSAGE_BYTES = 2**16


def open_server(run: Run, openings: Callable[[int], Opening], title: str, port: int) -> Server:
    """Each connection has a game of its own. Port 0 takes any free one."""

    def play(connection: ServerConnection) -> None:
        game = Game(run, openings)
        try:
            picture = game.reset()
            connection.send(json.dumps({"setup": _setup(run, title, picture)}))
            connection.send(picture.tobytes())
            for message in connection:
                connection.send(_answer(game, message))
        except ConnectionClosed:
            pass

    return serve(
        play,
        HOSTS[0],
        port,
        process_request=_guard,
        compression=None,
        ping_interval=None,  # Compiling may take minutes.
        max_size=MAX_MESSAGE_BYTES,
    )


def _guard(connection: ServerConnection, request: Request) -> Response | None:
    """Any web page can reach loopback, under its own origin or a name that it has pointed here."""
    hosts, origins = (request.headers.get_all(name) for name in ("Host", "Origin"))
    # The port is not compared, since a tunnel may give it another number.
    is_local = len(hosts) == 1 and hosts[0].partition(":")[0] in HOSTS
    needs_origin = request.path == "/game"
    if not is_local or ((origins or needs_origin) and origins != [f"http://{hosts[0]}"]):
        return connection.respond(HTTPStatus.FORBIDDEN, "Open this page at its loopback address.\n")
    if needs_origin:
        return None
    if request.path not in FILES:
        return connection.respond(HTTPStatus.NOT_FOUND, "There is no such page.\n")
    name, kind = FILES[request.path]
    text = resources.files("cct_jax.play").joinpath(name).read_text("utf-8")
    response = connection.respond(HTTPStatus.OK, text)
    del response.headers["Content-Type"]
    response.headers["Content-Type"] = f"{kind}; charset=utf-8"
    response.headers["Content-Security-Policy"] = POLICY
    return response


def _setup(run: Run, title: str, picture: Frame) -> dict[str, Any]:
    config, (height, width, _) = run.config, run.model.frames
    can_guide = config.model.actions and config.train.action_dropout > 0
    return controls_for(run.model.actions, config) | {
        "title": title,
        "height": height,
        "width": width,
        "views": picture.shape[1] // width,
        "steps": config.rollout.steps,
        "most_steps": config.diffusion.levels,
        "guidance": config.rollout.action_guidance if can_guide else None,
    }


def _answer(game: Game, message: str | bytes) -> str | bytes:
    """A picture's RGB bytes, a video's, or JSON."""
    try:
        match json.loads(message):
            case {"step": list(row)}:
                return game.step(row).tobytes()
            case {"reset": bool(another)}:
                return game.reset(another).tobytes()
            case {"steps": steps, "guidance": guidance}:
                game.change(steps, guidance)
                return "{}"
            case {"save": int(fps) | float(fps)}:
                return game.video(fps)
        raise InputError("the message is not understood")
    except (CctError, ValueError) as error:
        return json.dumps({"error": str(error)})
