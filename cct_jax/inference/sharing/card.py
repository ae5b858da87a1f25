"""An export's README.md. It names no licence, which is the owner's to choose."""

from cct_jax._support.text_table import markdown_table, markdown_text
from cct_jax._support.wording import counted
from cct_jax.config import RunConfig
from cct_jax.inference.sharing.portable import needed_parts
from cct_jax.specs import ActionSpace
from cct_jax.workdir.formats import Record

_PAGE = """\
---
library_name: cct_jax
tags:
- video-diffusion
- jax
---

# An autoregressive video diffusion model

It continues a clip from its first frames. Open it with `cct_jax`, which runs no code from here:

```python
import cct_jax

run = cct_jax.load("path/to/this/folder")  # or "hf:OWNER/NAME"
frames = run.rollout({context}, horizon={horizon})
```

{needs}{table}

`export.json` has every setting.

## Training footage

{footage}
"""
_FOOTAGE = {
    "recorded": (
        "`seen/` records all the footage that the model was trained on, so that cct_jax leaves it "
        "out when it scores the model."
    ),
    "fingerprints": (
        "This export names each set of clips that the model was trained on by a fingerprint, but "
        "does not record what each one holds. On any other clips, cct_jax cannot tell whether the "
        "model has seen them, and scores it only under `data.assume_unseen=True`."
    ),
    "unknown": (
        "There is no record of some footage that the model was trained on, so any clip may be one "
        "that it saw. Its scores say so."
    ),
}


def model_card(config: RunConfig, record: Record, actions: ActionSpace | None) -> str:
    rows = [("property", "value"), *_facts(config, record, actions).items()]
    table = markdown_table([list(map(markdown_text, row)) for row in rows])
    needs = ""
    if paths := list(needed_parts(config).values()):
        needs = (
            "It needs code that is not part of cct_jax. Install that yourself, and allow it with "
            f"`trust={paths!r}`.\n\n"
        )
    footage = _FOOTAGE[record["footage"]]
    context = "latents" if config.data.name == "latents" else '"clip.mp4"'
    return _PAGE.format(
        context=context, horizon=config.rollout.horizon, needs=needs, table=table, footage=footage
    )


def _facts(config: RunConfig, record: Record, actions: ActionSpace | None) -> dict[str, str]:
    data, rollout, scheme = config.data, config.rollout, config.scheme
    outside = needed_parts(config) | record["trained_with"]
    backbone = outside.get("model.backbone", config.model.backbone)
    solver = outside.get("rollout.solver", rollout.solver)
    codec = outside.get("model.codec", config.model.codec)
    training = "imported weights"
    if record["step"]:
        training = (
            f"{counted(record['step'], 'step')} of {counted(config.train.batch_size, 'clip')} on "
            f"{outside.get('data.name', data.name)}; the "
            f"{outside.get('scheme.objective', scheme.objective)} objective, with "
            f"clean_prefix={scheme.clean_prefix} and mask_prefix_loss={scheme.mask_prefix_loss}"
        )
    colour = "grey" if data.channels == 1 else "RGB"
    parts = [f"{part.name}: {part}" for part in actions.parts] if actions else ["none"]
    return {
        "network": f"{backbone}, {record['parameters']:,} parameters, {record['weights']} weights",
        "frames": f"{data.frames.height} high, {data.frames.width} wide, {colour}",
        "window": f"{data.window} frames, with {data.context} of context",
        "frame skip": str(data.frame_skip),
        "actions": "; ".join(parts),
        "diffusion": f"{config.diffusion.process}, with the codec {codec}",
        "training": training,
        "sampling": f"{rollout.protocol} protocol, {counted(rollout.steps, f'{solver} step')}",
        "exported with": ", ".join(f"{name} {v}" for name, v in record["versions"].items()),
    }
