"""Which keys and sliders stand for a model's actions."""

from typing import Any

from cct_jax.config import RunConfig
from cct_jax.specs import KEY, ActionSpace

# Keys are named as browsers name their places on the keyboard.
_DIRECTIONS = {
    ("ArrowLeft", "KeyA"): ("left", "west"),
    ("ArrowRight", "KeyD"): ("right", "east"),
    ("ArrowUp", "KeyW"): ("forward", "up", "north"),
    ("ArrowDown", "KeyS"): ("back", "backward", "down", "south"),
    ("Space",): ("space", "jump", "fire"),
}
BY_NAME = {name: keys for keys, names in _DIRECTIONS.items() for name in names}
BY_NAME |= {letter: (f"Key{letter.upper()}",) for letter in "abcdefghijklmnopqrstuvwxyz"}
BY_NAME |= {digit: (f"Digit{digit}",) for digit in "0123456789"}
SPARE_KEYS = [f"Digit{digit}" for digit in "1234567890"]
SPARE_KEYS += [f"Key{letter}" for letter in "QERTYUIOPFGHJKLZXCVBNM"]
IDLE_NAMES = ("none", "noop", "no-op", "no_op", "nothing", "stay", "idle", "wait")
MAX_BUTTONS = 64  # A part with more choices is typed as a number.


def controls_for(space: ActionSpace | None, config: RunConfig) -> dict[str, Any]:
    """`rest` is the action while no key is held. Without one, the world waits for a key."""
    if space is None:
        return {"buttons": [], "sliders": [], "rest": []}
    buttons, sliders = [], []
    for index, part in enumerate(space.parts):
        if not 0 < len(part.choices) <= MAX_BUTTONS:
            low, high = (0, len(part.choices) - 1) if part.choices else (part.low, part.high)
            step = 1 if part.choices else "any"
            sliders.append(
                {"part": index, "name": part.name, "min": low, "max": high, "step": step}
            )
        elif part.choices == KEY:
            buttons.append({"part": index, "name": part.name, "value": 1})
        else:
            prefix = "" if space.takes_ids else f"{part.name} "
            for value, choice in enumerate(part.choices):
                buttons.append({"part": index, "name": prefix + choice, "value": value})
    rest: list[float] | None = [part.rest for part in space.parts]
    if space.takes_ids and buttons and space.parts[0].choices != KEY:
        idle = [i for i, name in enumerate(space.parts[0].choices) if name.lower() in IDLE_NAMES][
            :1
        ]
        buttons = [button for button in buttons if button["value"] not in idle]
        # Among the four moves, `none` is trained only if the maze's walker pauses.
        is_trained = config.model.action_space or (
            config.data.name == "maze" and config.data.pauses
        )
        rest = [idle[0]] if idle and is_trained else None
    return {"buttons": _with_keys(buttons), "sliders": sliders, "rest": rest}


def _with_keys(buttons: list[dict[str, Any]]) -> list[dict[str, Any]]:
    taken: set[str] = set()
    for button in buttons:
        button["keys"] = [k for k in BY_NAME.get(button["name"].lower(), ()) if k not in taken]
        taken.update(button["keys"])
    spare = [key for key in SPARE_KEYS if key not in taken]
    for button, key in zip((b for b in buttons if not b["keys"]), spare, strict=False):
        button["keys"] = [key]
    return buttons
