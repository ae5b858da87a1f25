"""Lists the parts of a remote tar and fetches them: resumed, retried and verified."""

import hashlib
import itertools
import logging
import string
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import requests
from tqdm import tqdm

from cct_jax._support.errors import CctError, InputError, require

log = logging.getLogger(__name__)

ARCHIVE = "https://archive.org"
PART_SUFFIXES = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]
CHUNK_BYTES = 2**16
RETRY_SECONDS: Sequence[float] = (0, 1, 4, 15, 60)  # starts over whenever bytes arrive


class Part(NamedTuple):
    url: str
    size: int
    md5: str | None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def archive_parts(item: str, tar: str, count: int) -> list[Part]:
    """Parts on the Internet Archive, where each is an item whose metadata has its MD5."""
    parts = []
    for suffix in PART_SUFFIXES[:count]:
        name, page = f"{tar}.part{suffix}", f"{ARCHIVE}/metadata/{item}_{suffix}"
        response = _request("GET", page)
        is_json = response.ok and response.text.lstrip().startswith("{")
        files = {
            file["name"]: file for file in (response.json() if is_json else {}).get("files", [])
        }
        require(name in files, f"{page} does not list {name}; set data.path to a copy of the data")
        url = f"{ARCHIVE}/download/{item}_{suffix}/{name}"
        parts.append(Part(url, int(files[name]["size"]), files[name]["md5"]))
    return parts


def mirror_parts(base: str, tar: str) -> list[Part]:
    """Parts side by side under one address, with checksums if it has an MD5SUMS file."""
    listing = _request("GET", f"{base}/MD5SUMS")
    rows = [line.split() for line in listing.text.splitlines()] if listing.ok else []
    md5s = {row[1].lstrip("*./"): row[0].lower() for row in rows if len(row) == 2}
    parts = []
    for name in (f"{tar}.part{suffix}" for suffix in PART_SUFFIXES):
        response = _request("HEAD", f"{base}/{name}")
        if not response.ok:
            break
        require("Content-Length" in response.headers, f"{base} does not give the size of {name}")
        parts.append(
            Part(f"{base}/{name}", int(response.headers["Content-Length"]), md5s.get(name))
        )
    require(parts, f"{response.url} answered {response.status_code} {response.reason}")
    return parts


def file_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def fetch_chunks(part: Part, path: Path) -> Generator[bytes, None, None]:
    """The part's bytes: those `path` has, then the rest, added to it only as they are wanted."""
    path.touch()
    checksum = hashlib.md5(usedforsecurity=False)
    with tqdm(desc=part.name, total=part.size, unit="B", unit_scale=True, disable=None) as bar:
        for chunk in itertools.chain(file_chunks(path), _extend(part, path)):
            checksum.update(chunk)
            bar.update(len(chunk))
            yield chunk
    if path.stat().st_size != part.size or part.md5 not in (None, checksum.hexdigest()):
        path.unlink()
        raise InputError(
            f"{part.url} does not match its published size and MD5; run again to fetch it afresh"
        )


def _extend(part: Part, path: Path) -> Iterator[bytes]:
    delays = iter(RETRY_SECONDS)
    with path.open("ab", buffering=CHUNK_BYTES) as file:
        while (have := file.tell()) < part.size:
            problem: object = "the connection closed early"
            try:
                with _request("GET", part.url, start=have) as response:
                    require(response.ok, f"{part.url} answered {response.status_code}")
                    repeated = 0 if response.status_code == 206 else have  # Range was ignored
                    for chunk in response.iter_content(CHUNK_BYTES):
                        new, repeated = chunk[repeated:], max(0, repeated - len(chunk))
                        if new:
                            file.write(new)
                            yield new
            except requests.RequestException as error:
                problem = error
            if file.tell() > have:
                delays = iter(RETRY_SECONDS)
            if file.tell() < part.size:
                _wait_or_give_up(delays, part.url, problem)


def _request(method: str, url: str, start: int | None = None) -> requests.Response:
    """Any answer that asking again would not change. With `start`, the body is streamed."""
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    delays = iter(RETRY_SECONDS)
    while True:
        try:
            response = requests.request(
                method, url, headers=headers, stream=start is not None, timeout=60
            )
            if response.status_code >= 500 or response.status_code == 429:
                response.raise_for_status()
            return response
        except ValueError as error:
            raise InputError(f"{url} is not a valid address: {error}") from error
        except requests.RequestException as error:
            _wait_or_give_up(delays, url, error)


def _wait_or_give_up(delays: Iterator[float], url: str, problem: object) -> None:
    delay = next(delays, None)
    if delay is None:
        raise CctError(
            f"cannot download {url}: {problem}. Run again to resume, or set data.path to a copy"
        )
    log.warning("%s: %s; trying again in %g s", url, problem, delay)
    time.sleep(delay)
