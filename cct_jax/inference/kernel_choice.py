"""`model.kernels=auto`: uses a fused kernel only where it has proved right and faster.

A verdict is looked for in the run's kernels.json, then in the machine's cache, and is otherwise
reached by a trial in a process of its own.
"""

import dataclasses
import functools
import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import jax
from tqdm import tqdm

from cct_jax import runtime
from cct_jax._support import files, isolation
from cct_jax._support.errors import require
from cct_jax._support.threads import usable_cores
from cct_jax._support.wording import counted
from cct_jax.core.model import Model
from cct_jax.models import dispatch, ops, trial
from cct_jax.models.dispatch import Call, Card, Nesting
from cct_jax.workdir import Workdir

INTERPRETER = Card("Pallas's interpreter", multiprocessors=1, interpreted=True)

MAX_AT_ONCE = 8  # trials that compile side by side, in the memory that the run leaves free
SECONDS_TO_COMPILE, SECONDS_TO_RUN = 600.0, 120.0
UNCHECKED = "could not be tried"  # for want of memory, say: no verdict on the kernel itself
UNTRIED = "not tried on every host"

Verdicts = dict[str, str | None]  # by `Call.key`: why the kernel is not used, or None if it is


def find_card() -> Card | None:
    """This process's first device, if the kernels are written for it."""
    if os.environ.get("CCT_INTERPRET_KERNELS"):
        require(jax.device_count() == 1, "interpreting kernels needs one device")
        return INTERPRETER
    device = jax.local_devices()[0]
    hopper = getattr(device, "compute_capability", None) == "9.0"
    return Card(device.device_kind, device.core_count) if hopper else None


def choose(
    model: Model,
    setting: str,
    calls_of: Callable[[], list[Nesting]],
    workdir: Workdir | None = None,
) -> tuple[Model, str]:
    """`model` with its plan of kernels, and a line on what is in use and why anything is not.

    With a `workdir`, every process of the run must call this, and all choose alike.
    """
    card = find_card()
    unmet = lacking(setting, model.precision)
    shared = workdir is not None and jax.process_count() > 1
    nestings = calls_of() if shared or not unmet else []
    verdicts: Verdicts = {nesting[-1].key: unmet for nesting in nestings}
    if card and not unmet:
        kept = _read(workdir.kernels_file).get(_setup(card), {}) if workdir else {}
        verdicts = decide(nestings, functools.partial(_from_this_machine, card), kept)
    if shared:
        verdicts = agreed(runtime.gather(verdicts))
    if card and not unmet and workdir and runtime.is_lead():
        _add(workdir.kernels_file, card, verdicts)
    summary = f"none; {unmet}" if unmet else _summary(nestings, verdicts)
    return with_plan(model, card, nestings, verdicts), summary


def choose_split(
    model: Model, setting: str, calls_of: Callable[[], list[Nesting]], workdir: Workdir | None
) -> tuple[Model, str]:
    """For a step that XLA splits over all devices, which it can do only with cuDNN's kernel.

    A device runs the calls that are tried here, but the step is traced on every device's clips.
    """

    def splittable() -> list[Nesting]:
        return [nesting[-1:] for nesting in calls_of() if nesting[-1].kernel == ops.CUDNN]

    model, summary = choose(model, setting, splittable, workdir)
    approved = frozenset(call.with_batch(jax.device_count()) for call in model.plan.approved)
    plan = dataclasses.replace(model.plan, approved=approved)
    return dataclasses.replace(model, plan=plan), summary


def decide(
    nestings: list[Nesting], judge: Callable[[list[Call]], Verdicts], kept: Verdicts | None = None
) -> Verdicts:
    """From the outside in, since a fused op never makes the calls that its twin would."""
    verdicts = dict(kept or {})
    while calls := [call for call in _reached(nestings, verdicts) if call.key not in verdicts]:
        verdicts |= judge(calls)
    return verdicts


def with_plan(
    model: Model, card: Card | None, nestings: list[Nesting], verdicts: Verdicts
) -> Model:
    approved = frozenset(
        c for c in _reached(nestings, verdicts) if not verdicts.get(c.key, UNTRIED)
    )
    plan = dataclasses.replace(model.plan, card=card if approved else None, approved=approved)
    return dataclasses.replace(model, plan=plan)


def agreed(of_each_host: list[Verdicts]) -> Verdicts:
    """A kernel is used only if every host has approved it."""
    reasons = {
        key: [verdicts.get(key, UNTRIED) for verdicts in of_each_host]
        for key in set().union(*of_each_host)
    }
    return {key: next(filter(None, reasons[key]), None) for key in sorted(reasons)}


def lacking(setting: str, precision: str) -> str | None:
    """Why no kernel at all can be used here. `setting` is `model.kernels`."""
    needs = {
        "model.kernels is off": setting == "auto",
        "they need a Hopper GPU": find_card(),
        "they need bf16": precision == "bf16",
    }
    return next((reason for reason, met in needs.items() if not met), None)


def _reached(nestings: list[Nesting], verdicts: Verdicts) -> list[Call]:
    """The calls that run, as far as is known: those whose callers have all been turned down."""
    calls = [call for *outer, call in nestings if all(verdicts.get(c.key) for c in outer)]
    return list(dict.fromkeys(calls))


def _from_this_machine(card: Card, calls: list[Call]) -> Verdicts:
    path = files.cache_dir("kernels") / "verdicts.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock also keeps two runs on one machine from disturbing each other's timings.
    with filelock.FileLock(path.with_suffix(".lock")):
        known = _read(path).get(_setup(card), {})
        new = [call for call in calls if call.key not in known]
        found = {call.key: trial.obstacle(call, card) for call in new}
        fitting = [call for call in new if not found[call.key]]
        found |= _try(fitting, card, min(MAX_AT_ONCE, max(usable_cores() // 2, 1)))
        found |= _try([call for call in fitting if _unchecked(found[call.key])], card, at_once=1)
        _add(path, card, {key: reason for key, reason in found.items() if not _unchecked(reason)})
    return {call.key: (known | found)[call.key] for call in calls}


def _try(calls: list[Call], card: Card, at_once: int) -> Verdicts:
    device = jax.local_devices()[0].local_hardware_id
    results = isolation.side_by_side(
        [functools.partial(_trial_on, device, call, card) for call in calls],
        at_once,
        SECONDS_TO_COMPILE,
        SECONDS_TO_RUN,
        {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
    )
    verdicts: Verdicts = {}
    progress = tqdm(results, "trying kernels", len(calls), leave=False, disable=not calls)
    for call, result in zip(calls, progress, strict=True):
        if isinstance(result, isolation.Failure):
            kind = UNCHECKED if result.kind == "raised" else result.kind
            verdicts[call.key] = f"{kind}: {result.message}"
        else:
            verdicts[call.key] = result.objection
    return verdicts


def _trial_on(device: int, call: Call, card: Card) -> trial.Measured:
    jax.config.update("jax_cuda_visible_devices", str(device))
    prepared = trial.Trial(call, card)
    isolation.take_turn()
    return prepared.run()


def _unchecked(reason: str | None) -> bool:
    return bool(reason and reason.startswith(UNCHECKED))


def _setup(card: Card) -> str:
    """All that a verdict depends on, besides its call."""
    return f"{card.name} x {card.multiprocessors}, jax {jax.__version__}, code {_code()}"


@functools.cache
def _code() -> str:
    sources = sorted(Path(dispatch.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def _read(path: Path) -> dict[str, Any]:
    """Verdicts by setup. They can be reached again, so a damaged file counts as none."""
    try:
        return files.read_json(path)
    except FileNotFoundError, ValueError:
        return {}


def _add(path: Path, card: Card, verdicts: Verdicts) -> None:
    before = _read(path)
    after = before | {_setup(card): before.get(_setup(card), {}) | verdicts}
    if after != before:
        files.write_json(path, after)


def _summary(nestings: list[Nesting], verdicts: Verdicts) -> str:
    """Each op's count of shapes, and for those left to XLA the first reason of each kind."""
    used, refused = Counter[str](), defaultdict(list)
    for call in _reached(nestings, verdicts):
        if reason := verdicts.get(call.key, UNTRIED):
            refused[call.name, reason.partition(":")[0]].append(" ".join(reason.split())[:120])
        else:
            used[call.name] += 1
    parts = [", ".join(f"{name} ({counted(n, 'shape')})" for name, n in used.items()) or "none"]
    parts += [
        f"not {name} ({counted(len(why), 'shape')}): {why[0]}" for (name, _), why in refused.items()
    ]
    return "; ".join(parts)
