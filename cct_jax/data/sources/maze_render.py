"""Draws the maze with one ray per sub-column; edges are box-filtered exactly down a column."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, UInt8

from cct_jax.data.sources.maze_walk import SIZE

SKY = np.array([150, 224, 255], np.float32)
# One row for each quadrant of the maze.
WALLS = np.array([[205, 62, 52], [48, 92, 200], [44, 142, 72], [150, 146, 158]], np.float32)
MOTIFS = np.array([[250, 205, 150], [205, 225, 250], [22, 84, 48], [92, 52, 132]], np.float32)
FLOORS = np.array([[96, 88, 92], [214, 196, 150], [222, 158, 44], [156, 196, 104]], np.float32)
FOCAL = 0.85  # in half image widths, for a view of about 100 degrees
WALL_HEIGHT = 0.9  # in cells; the eye is half way up


@functools.partial(jax.jit, static_argnames="resolution")
def render(
    walls: Bool[Array, "frames y x"], poses: Float[Array, "frames 3"], resolution: int
) -> UInt8[Array, "frames height width 3"]:
    return jax.vmap(functools.partial(_render_frame, resolution=resolution))(walls, poses)


def _render_frame(walls: Array, pose: Array, resolution: int) -> Array:
    rays_per_pixel = 4 if resolution < 32 else 2
    x, y, angle = pose

    def rays(count: int) -> tuple[Array, Array]:
        """Directions of unit depth, from the left of the image to the right."""
        side = _centres(count) / FOCAL
        return jnp.cos(angle) - side * jnp.sin(angle), jnp.sin(angle) + side * jnp.cos(angle)

    dx, dy = rays(resolution * rays_per_pixel)
    depth_x, depth_y = _first_wall(walls.T, x, y, dx, dy), _first_wall(walls, y, x, dy, dx)
    depth, faces_x = jnp.minimum(depth_x, depth_y), depth_x < depth_y
    hit_x, hit_y = x + depth * dx, y + depth * dy
    quadrant = _quadrant(hit_x, hit_y)
    off_centre = jnp.abs(jnp.where(faces_x, hit_y, hit_x) % 1 - 0.5)
    motif_height = jnp.select(
        [quadrant == 0, quadrant == 1, quadrant == 2],
        [0.5 * (off_centre < 0.22), 0.22, 1.0 * (off_centre < 0.14)],  # window, band, pillar
        jnp.maximum(0.7 - 2 * off_centre, 0),  # diamond
    )
    light = (jnp.where(faces_x, 1.0, 0.8) * jnp.where(off_centre > 0.45, 0.75, 1.0))[:, None]
    wall, motif = light * jnp.asarray(WALLS)[quadrant], light * jnp.asarray(MOTIFS)[quadrant]
    half_height = FOCAL * WALL_HEIGHT / 2 / depth

    rows = _centres(resolution)[:, None]
    floor_depth = FOCAL * WALL_HEIGHT / 2 / np.maximum(rows, 1 / resolution)
    dx, dy = rays(resolution)
    floor_x, floor_y = x + floor_depth * dx, y + floor_depth * dy
    tiles = (2 * jnp.abs(floor_x % 2 - 1) - 1) * (2 * jnp.abs(floor_y % 2 - 1) - 1)
    floor_light = 1 + jnp.clip(8 * tiles, -1, 1) * 0.1 / (1 + floor_depth**2 * 4 / resolution)
    floor = jnp.asarray(FLOORS)[_quadrant(floor_x, floor_y)] * floor_light[..., None]
    behind = jnp.where(rows[..., None] > 0, floor, SKY)

    def cover(extent: Array) -> Array:
        """The share of each pixel's height that lies within `extent` of the horizon."""
        top, bottom = rows - 1 / resolution, rows + 1 / resolution
        inside = jnp.minimum(bottom, extent) - jnp.maximum(top, -extent)
        return jnp.maximum(inside, 0)[..., None] * (resolution / 2)

    image = behind
    for ray in range(rays_per_pixel):
        at = slice(ray, None, rays_per_pixel)
        image += (
            cover(half_height[at]) * (wall[at] - behind)
            + cover(half_height[at] * motif_height[at]) * (motif[at] - wall[at])
        ) / rays_per_pixel
    return jnp.clip(image + 0.5, 0, 255).astype(jnp.uint8)


def _centres(count: int) -> np.ndarray:
    return (np.arange(count, dtype=np.float32) + 0.5) * 2 / count - 1


def _quadrant(x: Array, y: Array) -> Array:
    return (x > SIZE / 2) + 2 * (y > SIZE / 2)


def _first_wall(walls: Array, a: Array, b: Array, da: Array, db: Array) -> Array:
    """The depth at which each ray first enters a cell of `walls[a, b]` across a line of fixed a."""
    lines = np.arange(1, SIZE, dtype=np.int32)[:, None]
    depth = (lines - a) / jnp.where(jnp.abs(da) < 1e-6, 1e-6, da)
    # A ray through a corner must not slip between two cells, so look a little to both sides.
    sides = [jnp.clip(b + depth * db + e, 0, SIZE - 1).astype(jnp.int32) for e in (-1e-4, 1e-4)]
    entered = lines - (da < 0)
    blocked = walls[entered, sides[0]] | walls[entered, sides[1]]
    return jnp.where(blocked & (depth > 0), depth, 2.0 * SIZE).min(axis=0)
