"""Finds each real clip's generated partner from their names."""

import os
import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence

Tokens = tuple[int | str, ...]


def partners(generated: list[str], real: list[str]) -> list[int] | None:
    """For each real name, the index of its generated one. None unless all have exactly one."""
    for identify in _IDENTITIES:
        ours, theirs = identify(_plain(generated)), identify(_plain(real))
        # If both sets say more after the number, what they say disagrees.
        if identify is _leading_number and ours != _own_tokens(_plain(generated)):
            theirs = _own_tokens(_plain(real))
        places = {identity: index for index, identity in enumerate(ours)}
        if len(places) == len(ours) == len(theirs) and places.keys() == set(theirs):
            return [places[identity] for identity in theirs]
    return None


def without_partner(names: list[str], others: list[str]) -> list[str]:
    """For a message: the names with no likeness among `others`."""
    candidates = []
    for identify in _IDENTITIES:
        ours, theirs = identify(_plain(names)), set(identify(_plain(others)))
        candidates.append([name for name, i in zip(names, ours, strict=True) if i not in theirs])
    return min(filter(None, candidates), key=len, default=names)


def _plain(names: list[str]) -> list[str]:
    return [unicodedata.normalize("NFC", name) for name in names]


def _own_tokens(names: list[str]) -> list[Tokens]:
    """Words and numbers, less those that the whole set shares, such as gen or seed0."""
    rows = [
        [int(t) if t.isdecimal() else t for t in re.findall(r"\d+|[^\W\d_]+", name.casefold())]
        for name in names
    ]
    for end in (0, -1):
        while all(rows) and len({row[end] for row in rows}) == 1:
            for row in rows:
                del row[end]
    shared = set.intersection(*({t for t in row if isinstance(t, str)} for row in rows))
    return [tuple(token for token in row if token not in shared) for row in rows]


def _own_letters(names: list[str]) -> list[str]:
    """Less a shared start or end that no separator sets off, as in walkGen. Numbers stay whole."""
    for _ in ("start", "end"):
        shared = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071
        names = [name.removeprefix(shared)[::-1] for name in names]
    return names


def _leading_number(names: list[str]) -> list[Tokens]:
    """The 7 of 7_a_red_car, or of sample_7_seed81."""
    return [row[:1] if row and isinstance(row[0], int) else row for row in _own_tokens(names)]


_IDENTITIES: tuple[Callable[[list[str]], Sequence[Hashable]], ...] = (
    list,
    _own_tokens,
    _own_letters,
    _leading_number,
)
