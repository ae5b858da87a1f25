"""An environment that shows, in its pixels, the action that it was last given."""

import gymnasium
import numpy as np
from gymnasium import spaces

SPACE = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    keys=spaces.MultiBinary(2),
    slots=spaces.MultiDiscrete([2, 5]),
    stick=spaces.Box(0, 200, (1,)),
)


class Mirror(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Discrete(100)

    def __init__(self, render_mode):
        self.render_mode, self.action_space = render_mode, SPACE
        self.screen = np.zeros((8, 6, 3), np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.screen[:] = self.np_random.integers(256, size=self.screen.shape)
        self.screen[1], self.time = seed, 0
        return self.time, {}

    def step(self, action):
        values = np.r_[action["gear"] + 1, action["keys"], action["slots"], action["stick"]]
        self.screen[0, :, 0], self.time = values, self.time + 1
        return self.time, 0.0, self.time == 7, False, {}

    def render(self):
        return self.screen


def by_the_clock(observation):
    stick = np.float32([10 * observation])
    return {"gear": 1, "keys": np.int8([0, 1]), "slots": np.array([1, 4]), "stick": stick}


def too_far(observation):
    return by_the_clock(observation + 20)


gymnasium.register("Mirror-v0", Mirror)
