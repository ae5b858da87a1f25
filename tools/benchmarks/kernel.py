"""The trials behind `model.kernels=auto`, with their figures."""

from dataclasses import replace

from cct_jax._support.errors import CctError
from cct_jax._support.isolation import take_turn
from cct_jax.assembly import build_model
from cct_jax.inference import kernel_choice
from cct_jax.models import trial
from cct_jax.models.dispatch import Plan
from tools.benchmarks.measure import Bench, Figures
from tools.benchmarks.table import duration


def op(bench: Bench, name: str, gradients: bool) -> Figures:
    """The op at each of the model's shapes that its kernel fits, summed. A wrong one fails."""
    config, card = bench.config, kernel_choice.find_card()
    model = replace(build_model(config), precision=config.train.precision, plan=Plan(gradients))
    nestings = model.calls(config.train.batch_size, config.data.window)
    calls = dict.fromkeys(call for *_, call in nestings if call.name == name)
    trials = {call: trial.Trial(call, card) for call in calls if not trial.obstacle(call, card)}
    take_turn()
    found = {call.key: prepared.run() for call, prepared in trials.items()}
    for key, measured in found.items():
        if measured.error:
            raise CctError(f"{key} is {measured.error}")
    if not found:
        raise CctError(f"the kernel fits none of this model's {len(calls)} shapes")
    fused, plain = (sum(measured.seconds[side] for measured in found.values()) for side in (0, 1))
    return {
        "seconds": fused,
        "shapes": {key: measured._asdict() for key, measured in found.items()},
        "note": f"XLA: {duration(plain)}; shapes: {len(found)}",
    }
