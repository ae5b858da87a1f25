"""Fetches weight files. CCT_OFFLINE=1 or HF_HUB_OFFLINE=1 keeps it off the network."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import requests

from cct_jax._support.download import fetch
from cct_jax._support.errors import CctError, require
from cct_jax._support.files import cache_dir, file_sha256
from cct_jax.metrics.extractors import WeightFile

ANSWER_SECONDS = 4.0


def download(file: WeightFile) -> Path:
    """The file from the first source that has it, checked against its hash."""
    failures = []
    for source in file.sources:
        try:
            return (_from_hub if source.startswith("hf:") else _from_address)(source, file)
        except Exception as error:  # each HTTP library has errors of its own
            failures.append(f"{source}: {error}".splitlines()[0])
    raise CctError(
        f"{file.names[0]} ({file.size}) could not be downloaded ({'; '.join(failures)}). "
        f"Put {' or '.join(file.names)} in a folder and set CCT_WEIGHTS_DIR to it"
    )


def _from_hub(source: str, file: WeightFile) -> Path:
    import huggingface_hub as hub

    owner, name, member = source.removeprefix("hf:").split("/", 2)
    repository = f"{owner}/{name}"
    path = hub.try_to_load_from_cache(repository, member)
    if not isinstance(path, str):
        _announce(hub.hf_hub_url(repository, member), file)
        path = hub.hf_hub_download(repository, member)
    require(_is_right(Path(path), file), f"{path} does not have the expected SHA-256")
    return Path(path)


def _from_address(url: str, file: WeightFile) -> Path:
    path = cache_dir("weights") / "downloads" / file.names[0]
    if path.exists() and not _is_right(path, file):
        path.unlink()
    if not path.exists():
        _announce(url, file)
    return fetch(url, path, file.sha256)


def _is_right(path: Path, file: WeightFile) -> bool:
    return file.sha256 is None or file.sha256 == file_sha256(path)


def _announce(url: str, file: WeightFile) -> None:
    """States size and licence, once the server has answered."""
    for switch in ("CCT_OFFLINE", "HF_HUB_OFFLINE"):
        if os.environ.get(switch, "").lower() in ("1", "true", "yes", "on"):
            raise CctError(f"{switch} is set")
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(requests.RequestException):
            requests.head(url, timeout=ANSWER_SECONDS)
            answered.set()

    # Behind a firewall that drops packets, a timeout applies to each of a host's addresses in turn
    # and not to the name lookup. The thread bounds the total.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if not answered.is_set():
        raise CctError("the server does not answer")
    print(f"Downloading {file.names[0]}: {file.size}, licence {file.licence}", file=sys.stderr)
