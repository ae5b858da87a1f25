"""Makes sure that like is compared with like: in pairs, frame rate, size and context."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cct_jax._support.errors import InputError, require, require_choice, require_range
from cct_jax._support.wording import counted
from cct_jax.metrics.clips import ClipSet, describe
from cct_jax.metrics.config import PAIRINGS
from cct_jax.metrics.copied_context import copied_frames
from cct_jax.metrics.pairing import partners, without_partner

NO_REFERENCE = "no reference was given: a second set of real clips, as many as were scored"
RATE_TOLERANCE = 0.03  # This admits rounded timestamps, and not 24 against 25.
GIF_TICK = 0.01  # seconds
# From this many real clips for each generated one, lending some to the floor hardly changes it.
FLOOR_RATIO = 5


@dataclass(frozen=True)
class ScoredSets:
    generated: ClipSet  # in the order of their real partners, if they have any
    real: ClipSet
    context: int
    no_pairs: str = ""  # why the clips have no partners
    reference: ClipSet | None = None
    no_floor: str = ""  # why there is no reference

    @property
    def candidates(self) -> dict[str, ClipSet]:
        """What is scored against the real clips."""
        return {"generated": self.generated} | ({"floor": self.reference} if self.reference else {})

    @property
    def lends_floor(self) -> bool:
        """Whether the floor is some of the real clips against the rest."""
        return not self.reference and len(self.real) >= FLOOR_RATIO * len(self.generated)

    def record(self) -> dict[str, Any]:
        """What the scores' `protocol` says of the sets."""
        sets = [clips for clips in (self.generated, self.real, self.reference) if clips]
        return {
            "real_clips": len(self.real),
            "paired": not self.no_pairs,
            "floor_real_clips": len(self.real) - len(self.generated) * self.lends_floor,
            "ranges": {c.name: list(c.pixel_range) for c in sets if c.pixel_range},
            "passed_over": {c.name: n for c in sets if (n := len(c.survey.passed_over))},
            "generated_digest": self.generated.digest,
            "real_digest": self.real.digest,
        }


def compare(
    generated: ClipSet,
    real: ClipSet,
    reference: ClipSet | None,
    *,
    context: int | None,
    pairing: str,
    needs_pairs: bool,
    any_rate: bool,
) -> ScoredSets:
    generated, no_pairs = _pair(generated, real, pairing, needs_pairs)
    for clips in filter(None, (generated, reference)):
        if not any_rate:
            _require_same_rate(clips, real, is_paired=clips is generated and not no_pairs)
        require(
            clips.shape == real.shape,
            f"{clips.name} clips have {describe(clips.shape)} and real clips have "
            f"{describe(real.shape)}; they must match, and both must include any context frames",
        )
    if context is None and (copied := copied_frames(generated, real, not no_pairs)):
        raise InputError(
            f"the generated clips start with {counted(copied, 'frame')} copied from real clips; "
            f"pass --context={copied} to leave them out, or --context=0 to score them"
        )
    context, length = context or 0, real.shape[0]
    require_range("context", context, 0)
    require(context < length, f"context is {context}, which leaves none of the {length} frames")
    if reference is None:
        return ScoredSets(generated, real, context, no_pairs, no_floor=NO_REFERENCE)
    require(
        len(reference) >= len(generated),
        f"reference holds {len(reference)} clips; a floor needs as many as the {len(generated)} "
        "generated ones",
    )
    if problem := overlap(reference, real):
        return ScoredSets(generated, real, context, no_pairs, no_floor=problem)
    chosen = sorted(shuffled(len(reference))[: len(generated)])
    return ScoredSets(generated, real, context, no_pairs, reference.take(chosen))


def overlap(reference: ClipSet, real: ClipSet) -> str:
    """Why `reference` would give too low a floor, or nothing if it shares no clip with `real`."""
    repeated = len(set(reference.hashes) & set(real.hashes))
    return f"reference repeats {repeated} of the real clips; it must not" if repeated else ""


def shuffled(count: int) -> list[int]:
    """The same order every time. Neighbours by name are often alike."""
    return np.random.default_rng(0).permutation(count).tolist()


def _pair(
    generated: ClipSet, real: ClipSet, pairing: str, needs_pairs: bool
) -> tuple[ClipSet, str]:
    """The generated clips in the order of their partners, or why they have none."""
    require_choice("pairing", pairing, PAIRINGS)
    if pairing == "none":
        return generated, "the pairing is none"
    if len(generated) != len(real):
        counts = f"generated holds {len(generated)} clips and real holds {len(real)}"
        require(pairing != "order", f"{counts}; to pair them in order the counts must match")
        return generated, counts
    ours, theirs = generated.names, real.names
    if pairing == "order" or not (ours and theirs):
        return generated, ""
    if order := partners(ours, theirs):
        return generated.take(order), ""
    problem = (
        f"the names do not say which clips are pairs: generated {without_partner(ours, theirs)[0]} "
        f"and real {without_partner(theirs, ours)[0]} have no one partner"
    )
    require(
        not needs_pairs,
        f"{problem}. If no clip is missing, pass --pairing=order to pair them in order of name, or "
        "--pairing=none to compare the sets only",
    )
    return generated, problem


def _require_same_rate(clips: ClipSet, real: ClipSet, is_paired: bool) -> None:
    """Without pairs, the real clips may have a spread of rates, and the others must be typical."""
    theirs = real.rates
    known = [rate for rate in theirs if rate]
    if not known:
        return
    slowest, fastest = min(known), max(known)
    low, high = np.quantile(known, 0.25, method="lower"), np.quantile(known, 0.75, method="higher")
    if own := [rate for rate in clips.rates if rate]:
        is_typical = low <= np.median(own) <= high
        slowest, fastest = (slowest, fastest) if is_typical else (float(low), float(high))
    for index, rate in enumerate(clips.rates):
        other = theirs[index] if is_paired else rate and min(max(rate, slowest), fastest)
        if not rate or not other or math.isclose(rate, other, rel_tol=RATE_TOLERANCE):
            continue
        names = clips.label(index), real.label(index if is_paired else theirs.index(other))
        has_gif = any(name.lower().endswith(".gif") for name in names)
        require(
            has_gif and abs(1 / rate - 1 / other) < 0.99 * GIF_TICK,
            f"{names[0]} has {rate:.4g} frames a second and {names[1]} has {other:.4g}, so their "
            "frames show different times. Resample one set; or if only the files' tags differ and "
            "the frames match one to one, pass --any-rate",
        )
