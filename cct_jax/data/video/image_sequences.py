"""Reads a folder of numbered images in the order of their numbers' values, and finds gaps."""

import contextlib
import datetime
import re
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from cct_jax._support.errors import InputError
from cct_jax.data.video.frame_times import frame_period, holds
from cct_jax.data.video.pixels import READ_ERRORS, Break, Picture, image_pixels

# A hyphen is a sign only where it cannot be the separator.
NUMBER = re.compile(r"(?:(?<![^_= ])-)?\d+(?:\.\d+)*")

Column = list[str]  # one run of digits from each name, padded to one width
Position = int | Fraction


def name_pattern(path: Path) -> str:
    """The same for names that differ only in their numbers, each of which becomes a slash."""
    return NUMBER.sub("/", path.stem.casefold())


def image_frames(folder: Path, sequences: list[list[Path]]) -> Iterator[Picture | Break]:
    if not sequences:
        raise InputError(f"{folder} holds no numbered images")
    ordered = _in_order(sequences[0]) if len(sequences) == 1 else None
    if ordered is None:
        raise InputError(
            f"{folder} mixes several image sequences ({min(sequences[0]).name} ... "
            f"{max(sequences[-1]).name}); give each clip a folder of its own"
        )
    paths, gaps = ordered
    for index, path in enumerate(paths):
        if index in gaps:
            between = f"between {paths[index - 1].name} and {path.name}"
            yield Break(f"{folder} is missing frames {between}; if it is not, number them evenly")
        try:
            with Image.open(path) as image:
                frame = image_pixels(image)
        except READ_ERRORS as error:
            yield Break(f"{path} is corrupt or unreadable: {error}")
        else:
            yield Picture(frame)


def _in_order(paths: list[Path]) -> tuple[list[Path], set[int]] | None:
    """The paths, and the indices of those after a gap. None if they are not one sequence."""
    slots = zip(*(NUMBER.findall(path.stem) for path in paths), strict=True)
    numbers = [_number(list(slot)) for slot in slots]
    values = [value for value, _ in numbers]
    order = sorted(range(len(paths)), key=lambda i: [value[i] for value in values])
    columns = [[column[i] for i in order] for _, columns in numbers for column in columns]
    is_padded = len({len(path.stem) for path in paths}) == 1
    fewest: set[int] | None = None
    # The order is settled. The readings differ only in how far apart they put the frames.
    for positions in _readings([[value[i] for i in order] for value in values], columns, is_padded):
        steps = np.diff(np.array(positions, object)).astype(float)
        if steps.min() > 0:
            gaps = {i + 1 for i, count in enumerate(holds(steps, frame_period(steps))) if count > 1}
            if fewest is None or len(gaps) < len(fewest):
                fewest = gaps
            if not gaps:
                break
    return None if fewest is None else ([paths[i] for i in order], fewest)


def _number(texts: list[str]) -> tuple[list[int], list[Column]]:
    """What stands at one place in each name, such as 7, -2, 0.31 or 12.30.59.

    Returns whole numbers in proportion to the values, and the runs of digits.
    """
    rows = [text.lstrip("-").split(".") for text in texts]
    count = max(map(len, rows))
    runs = [[row[i] if i < len(row) else "0" for row in rows] for i in range(count)]
    columns = [_padded(run, str.rjust) for run in runs]
    if count > 1 and not _counts_up(runs[-1]):
        columns[-1] = _padded(runs[-1], str.ljust)
    is_signed = not all(text.startswith("-") for text in texts)
    signs = [-1 if is_signed and text.startswith("-") else 1 for text in texts]
    values = [sign * int("".join(row)) for sign, *row in zip(signs, *columns, strict=True)]
    return values, columns


def _counts_up(digits: list[str]) -> bool:
    """Whether the digits after a dot are a counter, as in take1.9 and take1.10, not a fraction."""
    if any(len(text) > 1 and text.startswith("0") for text in digits):
        return False
    steps = np.diff(sorted(map(float, digits)))
    is_even = len(steps) > 1 and steps.min() == steps.max() > 0
    return is_even or any(len(text) > 1 and text.endswith("0") for text in digits)


def _padded(run: list[str], pad: Callable[[str, int, str], str]) -> Column:
    width = max(map(len, run))
    return [pad(text, width, "0") for text in run]


def _readings(
    values: list[list[int]], columns: list[Column], is_padded: bool
) -> Iterator[Sequence[Position]]:
    """Each way to read the names, which are in order, as positions in time."""
    changing = [value for value in values if len(set(value)) > 1]
    counters = [value for value in changing if np.diff(value).min() > 0]
    numbered = [value for value in counters if np.median(np.diff(value)) == 1]
    yield from numbered or counters
    # A frame number says exactly what is missing, whatever else changes in the name.
    if not changing or (numbered and len(changing) > 1):
        return
    varying = [i for i, column in enumerate(columns) if len(set(column)) > 1] or [0]
    for start in range(varying[0] + 1):
        *leading, last = columns[start : varying[-1] + 1]
        # An hour or a month may have lost its leading zero.
        leading = [[text.zfill(2) for text in column] for column in leading]
        stamps = ["".join(row) for row in zip(*leading, last, strict=True)]
        if len(leading) == 1 and len(leading[0][0]) >= 9:  # These are Unix seconds and a fraction.
            yield [int(stamp) for stamp in stamps]
        # Names such as 000059 and 1_11 are more likely a frame's number, or a clip's and a frame's.
        is_long = len(stamps[0]) >= 6 and not stamps[0].startswith("00")
        if len(leading) > 1 or is_long or (leading and is_padded):
            for read in (_date, lambda text: _clock(text, 3), lambda text: _clock(text, 2)):
                with contextlib.suppress(ValueError):
                    yield [read(stamp) for stamp in stamps]


def _date(digits: str) -> Fraction:
    day = datetime.date(int(digits[:4]), int(digits[4:6]), int(digits[6:8]))
    return day.toordinal() * 86400 + _clock(digits[8:].ljust(6, "0"), 3)


def _clock(digits: str, fields: int) -> Fraction:
    """Fields of two digits in base 60. What follows them is a fraction."""
    seconds, *rest = (int(digits[2 * i : 2 * i + 2]) for i in range(fields))
    for field in rest:
        if field >= 60:
            raise ValueError(f"{digits} is not a time")
        seconds = 60 * seconds + field
    return seconds + Fraction(f"0.{digits[2 * fields :]}0")
