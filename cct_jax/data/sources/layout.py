"""Reads from the names of folders and files which clips their owner holds out."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from cct_jax._support.errors import InputError, require

TRAIN, TEST, UNUSED = "train", "test", "unused"
BY_HASH = "by_hash"  # the value of data.held_out that sets the layout aside
# These mean the same with or without a training folder beside them.
PLAIN_NAMES = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["test", "testing", "val", "valid", "validation"], TEST),
}
_WORDS = PLAIN_NAMES | dict.fromkeys(
    ["tests", "validate", "eval", "evals", "evaluation", "dev", "holdout", "heldout"], TEST
)
_FILLER = (
    "(?:set|data|dataset|split|video|vid|clip|frame|image|episode|sequence|part|seen|unseen)s?"
)
_SPLIT_WORD = re.compile(f"({'|'.join(_WORDS)})(?:{_FILLER})?")

Place = tuple[str, ...]  # a clip's folders and then its file's name, which is "" for images


class _Name(NamedTuple):
    side: str
    rest: tuple[str, ...]  # its other words
    is_file: bool

    @property
    def is_clear(self) -> bool:
        """`train_01/` is. `train_station/` and `train.mp4` may show a railway."""
        return not (self.rest or self.is_file)


class _Reading(NamedTuple):
    sides: dict[Place, str]  # of each outermost name that says
    unclear: list[Place]  # what stands beside a split, and is neither side


def assign_sides(places: Sequence[Place], held_out: str, root: object) -> list[str]:
    """Each clip's side. All are TRAIN where the choice is left to us; an unclear layout raises."""
    if held_out == BY_HASH:
        return [TRAIN] * len(places)
    reading = _read_layout(places)
    sides = [_side_of(place, reading.sides) for place in places]
    if held_out:
        return _as_told(places, sides, held_out, root)

    tests = [place for place, side in reading.sides.items() if side == TEST]
    if reading.unclear:
        doubt = f"{_listed(reading.unclear)} beside the training clips"
    elif TRAIN in sides and not tests and None in sides:
        others = [place for place, side in zip(places, sides, strict=True) if side is None]
        doubt = f"{_listed(others)} outside the training folder"
    elif tests and TRAIN not in sides and (None not in sides or not any(map(_is_plain, tests))):
        doubt = f"{_listed(tests)} but no training folder"
    else:
        return [side or TRAIN for side in sides]
    raise InputError(
        f"{root} has {doubt}, so it is unclear what is held out. Name the folders or files to hold "
        f"out, as in data.held_out=NAME,OTHER, or set data.held_out={BY_HASH} to pool all the "
        "clips and hold out a share of them"
    )


def named_sides(places: Sequence[Place]) -> list[str | None]:
    """The side that each clip's names put it on, if any."""
    sides = _read_layout(places).sides
    return [_side_of(place, sides) for place in places]


def folder_side(name: str) -> str | None:
    """The side that a folder's name says by itself."""
    parsed = _parse(name, is_file=False)
    return parsed.side if parsed and parsed.is_clear else None


def _as_told(
    places: Sequence[Place], sides: list[str | None], held_out: str, root: object
) -> list[str]:
    """What is named as a test and is not chosen is not trained on either."""
    told = [UNUSED if side == TEST else TRAIN for side in sides]
    for name in held_out.split(","):
        pattern = PurePosixPath(name.strip()).as_posix()
        chosen = [number for number, place in enumerate(places) if _is_named(place, pattern)]
        require(chosen, f"data.held_out names {name!r}, but {root} has no such folder or clip")
        for number in chosen:
            told[number] = TEST
    require(TRAIN in told, f"data.held_out={held_out} leaves nothing in {root} to train on")
    return told


def _is_named(place: Place, pattern: str) -> bool:
    names = [*place, *("/".join(place[:end]) for end in range(2, len(place) + 1))]
    names += [place[-1].rpartition(".")[0]]
    return pattern in names or any(fnmatch.fnmatchcase(name, pattern) for name in names if name)


def _read_layout(places: Sequence[Place]) -> _Reading:
    reading = _read_folder(places, (), set())
    if len(set(reading.sides.values())) == 1:  # such as training_data/ around the real split
        inner = _read_folder(places, (), set(reading.sides))
        if TEST in inner.sides.values():
            return inner
    return reading


def _read_folder(places: Sequence[Place], folder: Place, ignored: set[Place]) -> _Reading:
    below, depth = defaultdict(list), len(folder)
    for place in places:
        below[place[: depth + 1]].append(place)
    files = {entry for entry, inside in below.items() if entry == inside[0]}
    parsed = {entry: _parse(entry[-1], entry in files) for entry in below if entry not in ignored}
    names = _split_names({entry: name for entry, name in parsed.items() if name}, len(below))
    reading = _Reading({entry: name.side for entry, name in names.items()}, [])

    kinds = {(name.side, name.is_file) for name in names.values()}
    for entry, inside in below.items():
        if entry in names:
            continue
        if entry in files:
            if (TEST, True) in kinds:
                reading.unclear.append(entry)
            continue
        inner = _read_folder(inside, entry, ignored)
        reading.sides.update(inner.sides)
        # Such as gameplay_test/ beside gameplay/. It may also be test_tube/, so ask.
        name = parsed.get(entry)
        may_be_test = (name and name.side == TEST) or entry[-1].casefold() == "unseen"
        is_in_doubt = (TRAIN, False) in kinds or (may_be_test and len(below) > 1)
        if is_in_doubt and not all(_side_of(place, inner.sides) for place in inside):
            reading.unclear.append(entry)
        else:
            reading.unclear.extend(inner.unclear)
    return reading


def _split_names(names: dict[Place, _Name], entries: int) -> dict[Place, _Name]:
    """Those of one folder's entries that name a split. A doubtful name needs its opposite."""
    kinds = set(names.values())
    if len(names) == entries and {name.side for name in kinds} == {TRAIN, TEST}:
        return names
    clear = {name.side for name in kinds if name.is_clear}
    wordings = {(name.side, name.rest) for name in kinds}

    def counts(name: _Name) -> bool:
        opposite = TEST if name.side == TRAIN else TRAIN
        return name.is_clear or opposite in clear or (opposite, name.rest) in wordings

    return {entry: name for entry, name in names.items() if counts(name)}


def _parse(name: str, is_file: bool) -> _Name | None:
    stem = (name.rpartition(".")[0] or name) if is_file else name
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", stem).casefold()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[\W_]*out", r"\1out", spaced))
    sides = {_WORDS[found[1]] for word in words if (found := _SPLIT_WORD.fullmatch(word))}
    if len(sides) != 1:
        return None
    rest = [w for w in words if not (_SPLIT_WORD.fullmatch(w) or re.fullmatch(_FILLER, w))]
    return _Name(sides.pop(), tuple(rest), is_file)


def _side_of(place: Place, sides: dict[Place, str]) -> str | None:
    starts = (place[:end] for end in range(1, len(place) + 1))
    return next((sides[start] for start in starts if start in sides), None)


def _is_plain(folder: Place) -> bool:
    return folder[-1].lower() in PLAIN_NAMES


def _listed(places: list[Place]) -> str:
    names = ["/".join(place) or "numbered images" for place in places[:3]]
    return ", ".join(names) + (f" and {len(places) - 3:,} more" if len(places) > 3 else "")
