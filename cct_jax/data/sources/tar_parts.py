"""Lists the parts of a tar on a server."""

import itertools
import string
from typing import NamedTuple

from cct_jax._support.download import request
from cct_jax._support.errors import require

ARCHIVE = "https://archive.org"
PART_SUFFIXES = ["".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2)]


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
        response = request("GET", page)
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
    listing = request("GET", f"{base}/MD5SUMS")
    rows = [line.split() for line in listing.text.splitlines()] if listing.ok else []
    md5s = {row[1].lstrip("*./"): row[0].lower() for row in rows if len(row) == 2}
    parts = []
    for name in (f"{tar}.part{suffix}" for suffix in PART_SUFFIXES):
        response = request("HEAD", f"{base}/{name}")
        if not response.ok:
            break
        require("Content-Length" in response.headers, f"{base} does not give the size of {name}")
        parts.append(
            Part(f"{base}/{name}", int(response.headers["Content-Length"]), md5s.get(name))
        )
    require(parts, f"{response.url} answered {response.status_code} {response.reason}")
    return parts
