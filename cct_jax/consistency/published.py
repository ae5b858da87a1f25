"""The figures of "In-Context Temporal Consistency Capability of Video Diffusion Models"."""

import math
from typing import NamedTuple

METRICS = ("consistency", "identity", "smoothness", "trajectory", "gain")
TABLE_SCENES, FIGURE_SCENES = 100, 80
MISS_IN_STANDARD_ERRORS = 3


class Scenario(NamedTuple):
    """What one batch of scenes is generated under. The defaults are the paper's."""

    strategy: str
    motion: str = "smooth"
    frames: int = 16
    dim: int = 64
    steps: int = 10


class Published(NamedTuple):
    mean: float
    sd: float | None
    scenes: int

    def is_missed_by(self, mean: float, sd: float, scenes: int) -> bool:
        """Where the paper gives no standard deviation, ours stands in for it."""
        variance = (self.sd or sd) ** 2 / self.scenes + sd**2 / scenes
        return abs(mean - self.mean) > MISS_IN_STANDARD_ERRORS * math.sqrt(variance)


# Table 1: the mean and standard deviation of each metric; the gain has a mean only.
_TABLE_1 = """
smooth      spatial   .0400 .0287  .2169 .0274  9.2256 .2691  .2171 .0280   .0140
smooth      temporal  .1356 .0332  .1961 .0445  9.0321 .2685  .1938 .0453  -.1470
smooth      bias      .2027 .0382  .1982 .0454  8.6304 .3176  .1953 .0463  -.1041
smooth      full      .1668 .0404  .2481 .0435  7.5555 .2495  .2428 .0428  -.0086
abrupt      spatial   .0362 .0352  .1786 .0331  9.2078 .3018  .1795 .0272  -.0278
abrupt      temporal  .1243 .0440  .1772 .0463  8.9750 .3311  .1488 .0390  -.1559
abrupt      bias      .1997 .0390  .1721 .0443  8.6744 .3079  .1434 .0372  -.1209
abrupt      full      .1576 .0360  .2152 .0497  7.5535 .2294  .1745 .0388  -.0364
oscillatory spatial   .0394 .0320  .2176 .0276  9.2428 .2889  .2174 .0276  -.0046
oscillatory temporal  .1406 .0405  .2023 .0421  8.9846 .2938  .2008 .0411  -.1226
oscillatory bias      .2043 .0360  .1965 .0429  8.6873 .3412  .1959 .0420  -.1230
oscillatory full      .1760 .0464  .2501 .0524  7.5180 .2711  .2472 .0515  -.0210
"""


def _table_1() -> dict[tuple[Scenario, str], Published]:
    table = {}
    for motion, strategy, *row in map(str.split, _TABLE_1.strip().splitlines()):
        means, sds = map(float, row[::2]), [*map(float, row[1::2]), None]
        for metric, mean, sd in zip(METRICS, means, sds, strict=True):
            table[Scenario(strategy, motion), metric] = Published(mean, sd, TABLE_SCENES)
    return table


TABLE_1 = _table_1()

# Every point of the sweeps that the text quotes. It does not name their motion; smooth is assumed.
SWEEPS = {
    point: Published(mean, None, FIGURE_SCENES)
    for point, mean in {
        (Scenario("bias", frames=4), "consistency"): 0.3361,
        (Scenario("bias", frames=32), "consistency"): 0.1844,
        (Scenario("full", frames=32), "identity"): 0.2437,
        (Scenario("spatial", frames=32), "identity"): 0.2143,
        (Scenario("full", frames=24), "identity"): 0.2465,
        (Scenario("spatial", frames=24), "identity"): 0.2181,
        (Scenario("full", dim=16), "consistency"): 0.3070,
        (Scenario("full", dim=16), "identity"): 0.4613,
        (Scenario("full", dim=256), "consistency"): 0.1361,
        (Scenario("full", dim=256), "identity"): 0.1277,
        (Scenario("full", steps=2), "consistency"): 0.1268,
        (Scenario("full", steps=50), "consistency"): 0.1792,
    }.items()
}
FULL_IDENTITY_OVER_STEPS = (0.2341, 0.2518)  # its range from 2 to 50 steps
