import pytest

from cct_jax import main
from cct_jax.training import checkpoints
from cct_jax.workdir import Workdir
from tests.helpers import smoke

CONFIG = smoke(model__actions=True, train__ema_decay=0.9)


def cct(*flags):
    main.main(list(map(str, flags)))


def refusal(*flags):
    with pytest.raises(SystemExit) as stop:
        cct(*flags)
    assert str(stop.value).startswith("error: ")
    return str(stop.value)


def newest(workdir):
    return checkpoints.restore_newest(Workdir(workdir))
