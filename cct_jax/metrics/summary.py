"""Scores as a table for the terminal."""

import math
from typing import Any

from cct_jax._support.text_table import plain_table
from cct_jax._support.wording import counted
from cct_jax.metrics.recordings import ONE_RECORDING
from cct_jax.metrics.table import metrics_among


def summary(scores: dict[str, Any]) -> str:
    """A row per metric and per floor or control, a column per horizon and segment."""
    protocol = scores["protocol"]
    metrics = {name: scores[name] for name in scores if metrics_among([name])}
    rows: list[tuple[str, dict[str, str]]] = []
    notes: dict[str, list[str]] = {}
    for name, entry in metrics.items():
        if entry["value"] is None:
            notes.setdefault(f"not computed: {entry['reason']}", []).append(name)
            continue
        beside = entry.get("controls") or {"floor": entry["floor"]}
        beside = beside | {key: entry[key] for key in entry.keys() & {"autoencoder"}}
        scale = max(abs(block["value"] or 0) for block in (entry, *beside.values()))
        decimals = min(6, max(1, 3 - math.floor(math.log10(scale)))) if scale else 3
        rows.append((name, _cells(entry, decimals, protocol["frames"])))
        for source, block in beside.items():
            if block["value"] is None:
                notes.setdefault(f"absent: {block['reason']}", ["floor"])
            else:
                rows.append((f"  {source}", _cells(block, decimals, protocol["frames"])))
    height, width = protocol["resolution"]
    against = "" if protocol.get("paired", True) else f" against {protocol['real_clips']} real ones"
    recordings = protocol.get("recordings", protocol["clips"])
    shared = recordings < protocol["clips"]
    over = f"their {recordings} recordings" if shared and recordings > 1 else "clips"
    title = (
        f"{protocol['clips']} clips of {width}x{height}{against}; "
        f"{counted(protocol['frames'], 'frame')} scored after "
        f"{protocol['context']} of context; {protocol['confidence']:.0%} intervals over {over}"
    )
    footer = [f"{', '.join(names)} {note}" for note, names in notes.items()]
    if control := scores.get("control"):
        low, high = control["interval"]
        footer.insert(
            0,
            f"control: {control['value']:+.3f} [{low:+.3f}, {high:+.3f}] dB of PSNR over "
            f"{counted(control['frames'], 'frame')}, under the true actions against another clip's",
        )
    return "\n".join([title, *_table(rows), *footer, *_reading_notes(protocol)])


def _reading_notes(protocol: dict[str, Any]) -> list[str]:
    """Scores from earlier releases have none of these entries."""
    ranges, passed_over = (protocol.get(key, {}).items() for key in ("ranges", "passed_over"))
    notes = [f"{name} was read in the range {low:g}..{high:g}" for name, (low, high) in ranges]
    notes += [f"{name} holds {counted(n, 'file')} besides its clips" for name, n in passed_over]
    if protocol.get("recordings") == 1:
        notes.append(ONE_RECORDING)
    if (rest := protocol.get("floor_real_clips")) != protocol.get("real_clips"):
        notes.append(f"the floor is {protocol['clips']} of the real clips against the other {rest}")
    return notes


def _cells(block: dict[str, Any], decimals: int, frames: int) -> dict[str, str]:
    def with_interval(estimate: dict[str, Any], sign: str = "") -> str:
        value, low, high = (
            f"{x:{sign}z.{decimals}f}" for x in (estimate["value"], *estimate["interval"])
        )
        return f"{value} [{low}, {high}]"

    spans = [(1, int(last), estimate) for last, estimate in block["horizons"].items()]
    spans += [(*estimate["frames"], estimate) for estimate in block["segments"]]
    cells = {f"{first}-{last}": f"{e['value']:z.{decimals}f}" for first, last, e in spans}
    cells.pop(f"1-{frames}", None)
    if block["drift"]["value"] is not None:
        cells["drift"] = with_interval(block["drift"], "+")
    return {f"frames 1-{frames}": with_interval(block), **cells}


def _table(rows: list[tuple[str, dict[str, str]]]) -> list[str]:
    if not rows:
        return []
    fullest = sorted((cells for _, cells in rows), key=len, reverse=True)
    columns = list(dict.fromkeys(column for cells in fullest for column in cells))
    grid = [["", *columns]] + [[name, *(cells.get(c, "") for c in columns)] for name, cells in rows]
    return [plain_table(grid, right=range(1, len(grid[0])))]
