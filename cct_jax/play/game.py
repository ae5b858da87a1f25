"""One player's game: a frame for each action, and a record of what was played."""

import itertools
import math
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cct_jax._support import settings
from cct_jax._support.errors import require
from cct_jax._support.wording import counted
from cct_jax.data.video.pixels import Frame, as_rgb
from cct_jax.data.video.video_writer import save_video
from cct_jax.inference.run import Run
from cct_jax.inference.run_inputs import as_actions
from cct_jax.play.openings import Opening

MAX_KEPT_BYTES = 2**28
MAX_KEPT_FRAMES = 18_000  # ten minutes at 30 a second
SAVED_HEIGHT = 256  # Small frames are enlarged to about this, or a codec would blur them.


class Game:
    """Its pictures show the model's frame, and to the right of it the true one, if there is one."""

    def __init__(self, run: Run, openings: Callable[[int], Opening]) -> None:
        self._run, self._openings, self._number, self._seed = run, openings, 0, 0
        room = min(MAX_KEPT_FRAMES, MAX_KEPT_BYTES // (6 * math.prod(run.model.frames[:2])))
        self._played: deque[Frame] = deque(maxlen=room)

    def reset(self, another: bool = False) -> Frame:
        self._number += another
        frames, actions, self._world = self._openings(self._number)
        space, window = self._run.model.actions, self._run.config.data.window
        known = as_actions(actions, (1, len(frames)), False, space, from_data=True)
        self._frames = deque(frames, maxlen=window)
        self._actions = deque([] if known is None else known[0], maxlen=window)
        self._start()
        self._played.clear()
        return self._show(frames[-1], frames[-1] if self._world else None)

    def change(self, steps: Any, guidance: Any) -> None:
        """The game goes on from where it is. The first frame after this compiles."""
        changes = {"rollout.steps": steps, "rollout.action_guidance": guidance}
        self._run = replace(self._run, config=settings.replace(self._run.config, changes))
        self._start()

    def step(self, row: Any) -> Frame:
        """`row` has a value for each part of the action."""
        space = self._run.model.actions
        self._action, truth = None, None
        if space:
            count = len(space.parts)
            require(
                len(row) == count and None not in row, f"an action has {counted(count, 'part')}"
            )
            given = row if len(row) > 1 else row[0]
            checked = np.asarray(as_actions([given], (1, 1), False, space))
            self._action = checked[0, 0]
            self._actions.append(self._action)
            truth = self._world.after(int(checked.flat[0])) if self._world else None
        self._frames.append(next(self._stream))
        return self._show(self._frames[-1], truth)

    def video(self, fps: Any) -> bytes:
        clip = np.stack(self._played)
        room = math.isqrt(4 * MAX_KEPT_BYTES // clip.nbytes)
        scale = max(1, min(SAVED_HEIGHT // clip.shape[1], room))
        with tempfile.TemporaryDirectory() as folder:
            enlarged = clip.repeat(scale, axis=1).repeat(scale, axis=2)
            return save_video(Path(folder, "played.mp4"), enlarged, fps=fps).read_bytes()

    def _start(self) -> None:
        self._seed += 1
        before = np.stack(self._actions) if self._actions else None
        actions = (self._action for _ in itertools.count())
        self._stream = self._run.stream(np.stack(self._frames), actions, self._seed, before)

    def _show(self, frame: np.ndarray, truth: np.ndarray | None) -> Frame:
        frame = np.asarray(self._run.model.codec.show(frame[None, None]))[0, 0]
        self._played.append(as_rgb(frame if truth is None else np.hstack([frame, truth])))
        return self._played[-1]
