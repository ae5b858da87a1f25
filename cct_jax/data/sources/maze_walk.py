"""A random maze and an agent's walk through it, by the rules of TECO's DMLab collector."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from cct_jax.data.actions import FORWARD, LEFT, NONE, RIGHT, UNKNOWN

SIZE = 9
EXTRA_OPENINGS = 0.15
SPIN_FRAMES = 20
FRAMES_PER_CELL = 5
FRAMES_PER_QUARTER_TURN = 7
FULL_TURN = 4 * FRAMES_PER_QUARTER_TURN
CLEARANCE = 0.4  # in cells, between a player and any wall
CORNERS = [(-1, -1), (-1, 1), (1, -1), (1, 1)]

# Cells are numbered y * SIZE + x. Headings go clockwise seen from above: +x, +y, -x, -y.
MOVES = (1, SIZE, -1, -SIZE)
INNER = [y * SIZE + x for y in range(1, SIZE - 1) for x in range(1, SIZE - 1)]
ROOMS = [y * SIZE + x for y in range(1, SIZE, 2) for x in range(1, SIZE, 2)]
ANGLES = np.arange(FULL_TURN) * (2 * np.pi / FULL_TURN)
# Whole steps along an axis, so that no error builds up over a long walk.
STRIDES = np.rint([np.cos(ANGLES), np.sin(ANGLES)])


class Episodes(NamedTuple):
    walls: Bool[np.ndarray, "batch y x"]
    poses: Float[np.ndarray, "batch time 3"]  # x, y and heading in radians
    actions: Int[np.ndarray, "batch time"]


def episodes(seeds: Sequence[int], lengths: Sequence[int], pauses: float = 0.0) -> Episodes:
    """A longer episode of a seed begins with the shorter one. After its end the agent stands."""
    walls = np.ones((len(seeds), SIZE * SIZE), bool)
    actions = np.full((len(seeds), max(lengths)), NONE, np.int8)
    cells, headings = np.empty((2, len(seeds), 1), int)
    for row, (seed, length) in enumerate(zip(seeds, lengths, strict=True)):
        free, cells[row], headings[row], steps = _walk(seed, length)
        steps = _with_pauses(steps, seed, pauses) if pauses else steps
        walls[row, list(free)], actions[row, :length] = False, steps

    headings = (headings + np.cumsum(1 * (actions == RIGHT) - (actions == LEFT), 1)) % FULL_TURN
    moved = np.cumsum(STRIDES[:, headings] * (actions == FORWARD), axis=2)
    x, y = moved / FRAMES_PER_CELL + [cells % SIZE + 0.5, cells // SIZE + 0.5]
    return Episodes(walls.reshape(-1, SIZE, SIZE), np.stack([x, y, ANGLES[headings]], 2), actions)


def moved(
    walls: Bool[np.ndarray, "y x"], pose: Float[np.ndarray, " 3"], action: int
) -> Float[np.ndarray, " 3"]:
    """The pose after a player's action. A player may face any way, and slides along walls."""
    turn = 2 * np.pi / FULL_TURN * (int(action == RIGHT) - int(action == LEFT))
    place, angle = pose[:2], pose[2] + turn
    if action == FORWARD:
        for step in np.diag([np.cos(angle), np.sin(angle)]) / FRAMES_PER_CELL:
            x, y = (place + step + CLEARANCE * np.array(CORNERS)).astype(int).T
            place = place if walls[y, x].any() else place + step
    return np.append(place, angle)


def _with_pauses(steps: list[int], seed: int, share: float) -> list[int]:
    """Pauses of any length. They draw from their own numbers, so the path stays as it is."""
    rng, slowed = random.Random(f"pauses {seed}"), steps[:1]
    for step in steps[1:]:
        while rng.random() < share:
            slowed.append(NONE)
        slowed.append(step)
    return slowed[: len(steps)]


def _walk(seed: int, length: int) -> tuple[set[int], int, int, list[int]]:
    """The free cells, the first cell and heading, and the actions."""
    rng = random.Random(seed)
    free = _carve(rng)
    first_cell = cell = _pick(rng, ROOMS)
    first_heading = int(rng.random() * FULL_TURN)
    heading = first_heading - SPIN_FRAMES
    steps = [UNKNOWN] + [LEFT] * SPIN_FRAMES
    while len(steps) < length:
        for target in _path_to_far_cell(rng, free, cell):
            wanted = MOVES.index(target - cell) * FRAMES_PER_QUARTER_TURN
            turn = (wanted - heading) % FULL_TURN
            if turn < FULL_TURN // 2 or (turn == FULL_TURN // 2 and rng.random() < 0.5):
                steps += [RIGHT] * turn
            else:
                steps += [LEFT] * (FULL_TURN - turn)
            steps += [FORWARD] * FRAMES_PER_CELL
            cell, heading = target, wanted
    return free, first_cell, first_heading, steps[:length]


def _pick(rng: random.Random, options: list[int]) -> int:
    # Of Random's methods, only random() is promised to stay the same across Python versions.
    return options[int(rng.random() * len(options))]


def _carve(rng: random.Random) -> set[int]:
    trail = [_pick(rng, ROOMS)]
    free, unvisited = set(trail), set(ROOMS) - set(trail)
    while unvisited:
        here = trail[-1]
        if moves := [move for move in MOVES if here + 2 * move in unvisited]:
            move = _pick(rng, moves)
            free |= {here + move, here + 2 * move}
            unvisited.remove(here + 2 * move)
            trail.append(here + 2 * move)
        else:
            trail.pop()
    return free | {cell for cell in INNER if rng.random() < EXTRA_OPENINGS}


def _path_to_far_cell(rng: random.Random, free: set[int], start: int) -> list[int]:
    """The shortest path to one of the farther half of the cells."""
    came_from, by_distance = {start: start}, [start]
    for cell in by_distance:
        for move in MOVES:
            if cell + move in free and cell + move not in came_from:
                came_from[cell + move] = cell
                by_distance.append(cell + move)
    path = [_pick(rng, by_distance[len(by_distance) // 2 :])]
    while came_from[path[-1]] != start:
        path.append(came_from[path[-1]])
    return path[::-1]
