"""The checksum of an outside part's code: all that it refers to, in every module of its project."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from cct_jax._support import files, patches
from cct_jax._support.errors import InputError, require
from cct_jax._support.source_trees import EVERYTHING, Excerpt, excerpt


@dataclass(frozen=True)
class PartSource:
    checksum: str
    folder: Path  # the entry of the import path that leads to it
    specs: dict[str, ModuleSpec | None]

    def is_loaded(self) -> bool:
        """False once one of its modules has been imported again."""
        return all(
            getattr(sys.modules.get(name), "__spec__", None) is spec
            for name, spec in self.specs.items()
        )


@dataclass(frozen=True)
class _Import:
    spec: ModuleSpec | None  # A reload makes a new one.
    checksum: str  # of the whole file
    state: patches.ModuleState


_imports: dict[str, _Import] = {}  # by module, the import that was last found true to its file


def of(kind: Any, path: str, just_imported: Collection[str]) -> PartSource:
    """Refuses code that runs otherwise than its files say, so the checksum is of what runs."""
    named, _, attribute = path.partition(":")
    before, folder = set(sys.modules), _folder(sys.modules[named])
    waiting = [(named, attribute.partition(".")[0])]
    if kind.__module__ in before:
        waiting.append((kind.__module__, kind.__qualname__.partition(".")[0]))
    packages = {module.partition(".")[0] for module, _ in waiting}
    wanted: dict[str, set[str]] = defaultdict(set)
    excerpts: dict[str, Excerpt] = {}
    while waiting:
        module, name = waiting.pop()
        if not patches.is_ours(module) and name not in wanted[module]:
            wanted[module].add(name)
            excerpts[module] = _read(sys.modules[module], wanted[module])
            waiting += _own_names(excerpts[module].imports, packages, folder)
            if package := module.rpartition(".")[0]:  # Its __init__.py has run too.
                waiting.append((package, ""))
    specs = {module: sys.modules[module].__spec__ for module in excerpts}
    new = {module for module in specs if module in just_imported or module not in before}
    unchecked = {m for m in specs if m not in _imports or _imports[m].spec is not specs[m]}
    # The unchecked ones come last, so that a refusal is repeated until its cause is gone.
    for module in sorted(specs, key=unchecked.__contains__):
        _require_as_written(sys.modules[module], module in new, bool(unchecked - new))
    checksum = files.digest({module: found.checksum for module, found in excerpts.items()})
    return PartSource(checksum, folder, specs)


def _require_as_written(module: ModuleType, just_imported: bool, after_reload: bool) -> None:
    """After any reload, a module may hold on to what it took from the old one."""
    name, checksum = module.__name__, _read(module, {EVERYTHING}).checksum
    state, known = patches.state_of(module), _imports.get(name)
    edited = known and known.spec is module.__spec__ and known.checksum != checksum
    if known is None or just_imported or after_reload:
        written = state if just_imported else patches.state_as_written(module)
        known = _Import(module.__spec__, checksum, written)
    changed = patches.changes(known.state, state)
    require(
        not changed and not edited,
        f"{', '.join(changed[:3]) or name} is not what {module.__file__} says: a file was edited "
        "after it was imported, or the module was changed in memory. Keep every change in the "
        f"file or in the part's options; then restart Python, or call importlib.reload({name})",
    )
    _imports[name] = known


def _folder(module: ModuleType) -> Path:
    require(
        getattr(module, "__file__", None),
        f"the module {module.__name__} has no file, so no other process can import it",
    )
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    return Path(str(module.__file__)).absolute().parents[depth]


def _read(module: ModuleType, names: Collection[str]) -> Excerpt:
    if not getattr(module, "__file__", None):  # A folder without __init__.py has no code.
        return Excerpt("", ())
    file = Path(str(module.__file__))
    try:
        if file.suffix != ".py":
            return Excerpt(hashlib.sha256(file.read_bytes()).hexdigest(), ())
        return excerpt(file.read_bytes(), module.__package__ or "", frozenset(names))
    except (OSError, SyntaxError) as error:
        raise InputError(f"{file} no longer holds {module.__name__}: {error}") from error


def _own_names(
    imports: Collection[tuple[str, str]], packages: set[str], folder: Path
) -> Iterator[tuple[str, str]]:
    """Imports them too, so that one which a function imports later cannot change until then."""
    for origin, name in imports:
        top = origin.partition(".")[0]
        if patches.is_ours(top) or not (top in packages or _lies_beside(top, folder)):
            continue
        for module, wanted in ((origin, name), (f"{origin}.{name}", EVERYTHING)):
            with contextlib.suppress(ImportError):
                importlib.import_module(module)
                yield module, wanted


def _lies_beside(top: str, folder: Path) -> bool:
    """In a project's own folder. Where pip installs, the neighbours are other people's."""
    there = (folder / f"{top}.py").is_file() or any((folder / top).glob("*.py"))
    if not there or any(folder.glob("*.dist-info")):
        return False
    spec = importlib.util.find_spec(top)  # An installed package of the same name may come first.
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return any(place and Path(place).absolute().parent == folder for place in places)
