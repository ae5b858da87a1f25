from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class EdgeError:
    """How far the differences between neighbouring pixels are from the true ones."""

    power: float = 1.0
    better = "lower"
    bounds = (0, np.inf)

    def distance(self, generated: np.ndarray, real: np.ndarray) -> np.ndarray:
        errors = (np.abs(np.diff(generated - real, axis=axis)) ** self.power for axis in (1, 2))
        return sum(error.mean(axis=(1, 2, 3)) for error in errors)
