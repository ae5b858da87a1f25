"""The source of a study's outside parts. parts.json keeps it as it was when the study last ran,
so that a report is of that code, and imports none of it."""

from pathlib import Path

from cct_jax._support import part_names, settings
from cct_jax.config import RunConfig, as_flat
from cct_jax.models.config import ModelConfig
from cct_jax.workdir import pins, records

RECORD = "parts.json"


class KnownParts:
    """Without a study's `root`, every part is imported and taken as it is now."""

    def __init__(self, root: Path | None = None) -> None:
        record = (root and records.read_if_whole(root / RECORD, "parts")) or {}
        self._pinned: dict[str, str] = record.get("pinned", {})
        self._frame_causal: dict[str, bool] = record.get("frame_causal", {})
        self._from_record = bool(record)
        self.import_path: tuple[str, ...] = ()

    def pinned(self, config: RunConfig) -> RunConfig:
        names = pins.outside_parts(config)
        if not self._from_record:
            metrics = filter(part_names.is_outside, config.eval.metrics)
            names |= {f"eval.metrics {name}": name for name in metrics}
        if not names:
            return config
        if not self._pinned.keys() >= set(names.values()):
            found = pins.as_they_are(config, {key.split()[0] for key in names})
            flat = as_flat(found)
            self._pinned = {name: flat.get(key, name) for key, name in names.items()} | self._pinned
            self.import_path = tuple(dict.fromkeys(self.import_path + found.import_path))
        chosen = {key: self._pinned[name] for key, name in pins.outside_parts(config).items()}
        config = settings.replace(config, chosen | {"import_path": self.import_path})
        if not self._from_record:
            config.require_backbone_fits()
        return config

    def frame_causal(self, model: ModelConfig) -> bool:
        if not (model.causal and part_names.is_outside(model.backbone)):
            return model.frame_causal
        if model.backbone not in self._frame_causal:
            self._frame_causal[model.backbone] = model.frame_causal
        return self._frame_causal[model.backbone]

    def save(self, root: Path) -> None:
        """Beside what is there, so that a wider grid from before can still be reported."""
        if self._pinned:
            before = KnownParts(root)
            pinned = before._pinned | self._pinned
            frame_causal = before._frame_causal | self._frame_causal
            records.write(root / RECORD, {"pinned": pinned, "frame_causal": frame_causal})
