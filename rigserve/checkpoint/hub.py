"""Read one revision of a repository on the Hugging Face hub, through the hub's own client and its settings.

The client's own download cannot be capped, and starts a file again after a kill, so this module streams the bytes.
"""

import hashlib
import re
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from rigserve.common.errors import UserError
from rigserve.patches.loader.reader import CHUNK_BYTES, Reader
from rigserve.placement.models.headers import MAX_HEADER_BYTES, Entry, entries_in
from rigserve.placement.models.shards import CONFIG, is_companion, is_plain_name

TIMEOUT_S = 20
FIRST_PAUSE_S, MAX_PAUSE_S = 1.0, 300
ATTEMPTS = 9
"""A request is given up after this many failures with no new byte between them, which takes about four minutes."""

_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIRST_READ_BYTES = 256 << 10

Result = TypeVar("Result")


class Source(NamedTuple):
    repository: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "Source":
        if not (match := _SOURCE.fullmatch(text.strip())):
            raise UserError(
                f"a source is a Hugging Face id, as in owner/name or owner/name@REVISION, not {text[:200]!r}"
            )
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return f"{self.repository}@{self.revision}" if self.revision else self.repository


class RemoteFile(NamedTuple):
    size: int
    digest: str
    """This is the SHA-256 of a large file, or the id of a small one's git blob."""

    def matches(self, path: Path) -> bool:
        hasher = hashlib.sha256() if len(self.digest) == 64 else hashlib.sha1(b"blob %d\0" % self.size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: hasher).hexdigest() == self.digest


class _Interrupted(Exception):
    pass


class Repository:
    def __init__(self, source: Source, attempts: int = ATTEMPTS) -> None:
        """Look the revision up. `source` then names its commit, and `files` has its weights and their small files."""
        from huggingface_hub import HfApi

        self.source, self._attempts, self._api = source, attempts, HfApi()
        ask = {"revision": source.revision, "files_metadata": True, "timeout": TIMEOUT_S}
        try:
            info = self._retrying(lambda: self._api.model_info(source.repository, **ask), Reader())
        except ValueError as error:  # The hub allows no such name, or the endpoint's reply is not JSON.
            raise UserError(f"cannot look {source} up at {self.endpoint}: {str(error)[:200].rstrip('.')}") from None
        if not _COMMIT.fullmatch(info.sha or ""):
            raise UserError(f"{self.endpoint} names no commit for {source}")
        self.source, self.needs_token = source._replace(revision=info.sha), bool(info.gated or info.private)
        self.files: dict[str, RemoteFile] = {}
        for each in info.siblings or ():
            name, size = each.rfilename, each.size or 0
            if is_companion(name, size) or (is_plain_name(name) and name.endswith(".safetensors")):
                self.files[name] = RemoteFile(size, each.lfs.sha256 if each.lfs else each.blob_id or "")
        if CONFIG not in self.files or not self.shards:
            raise UserError(f"{self.source} has no {CONFIG} or no safetensors weights")

    @property
    def endpoint(self) -> str:
        return str(self._api.endpoint)

    @property
    def shards(self) -> list[str]:
        return sorted(name for name in self.files if name.endswith(".safetensors"))

    def download(self, name: str, path: Path, reader: Reader) -> None:
        """Complete the file at `path`, and check its hash. One that is wrong is downloaded once more."""

        def append() -> None:
            with path.open("ab") as file, closing(self._chunks(name, file.tell(), wanted.size)) as chunks:
                for chunk in chunks:
                    reader.pace(len(chunk))
                    file.write(chunk)

        wanted = self.files[name]
        for _ in range(2):
            path.touch()
            self._retrying(append, reader, lambda: path.stat().st_size)
            if wanted.matches(path):
                return
            path.unlink()
        raise UserError(
            f"{name} came from {self.endpoint} twice with the wrong hash; try another HF_ENDPOINT, or test this host's "
            "memory and disk"
        )

    def entries(self, shard: str) -> dict[str, Entry]:
        """Return a shard's tensors, from its header alone."""

        def read(start: int, end: int) -> bytes:
            return self._retrying(lambda: b"".join(self._chunks(shard, start, min(end, size))), Reader())

        size = self.files[shard].size
        head = read(0, _FIRST_READ_BYTES)
        end = 8 + min(int.from_bytes(head[:8], "little"), MAX_HEADER_BYTES)
        return entries_in((head + read(len(head), end))[8:end], size, f"{shard} of {self.source.repository}")

    def _chunks(self, name: str, start: int, end: int) -> Generator[bytes]:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        if start >= end:
            return
        url = hf_hub_url(self.source.repository, name, revision=self.source.revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_S, follow_redirects=True) as reply:
            hf_raise_for_status(reply)
            position = start if reply.status_code == 206 else 0  # A mirror may ignore the range.
            for chunk in reply.iter_bytes(CHUNK_BYTES // 16):
                yield chunk[max(start - position, 0) : end - position]
                if (position := position + len(chunk)) >= end:
                    return
        raise _Interrupted("the reply ended early")

    def _retrying(self, work: Callable[[], Result], reader: Reader, done: Callable[[], int] = int) -> Result:
        """Repeat `work` while the hub is busy or out of reach. `done` measures progress, which renews the attempts."""
        from huggingface_hub import errors

        failures = 0
        while True:
            before = done()
            try:
                return work()
            except errors.OfflineModeIsEnabled:
                raise UserError(f"{self.source} must be downloaded, and HF_HUB_OFFLINE forbids that") from None
            except (errors.HTTPError, _Interrupted) as error:
                reply: Any = getattr(error, "response", None)
                status, asked_s = (reply.status_code, reply.headers.get("retry-after", "")) if reply else (0, "")
                failures = 1 if done() > before else failures + 1
                if failures >= self._attempts or (400 <= status < 500 and status not in (408, 429)):
                    raise UserError(self._advice(status, error)) from None
            pause_s = float(asked_s) if asked_s.isdecimal() else FIRST_PAUSE_S * 2 ** (failures - 1)
            reader.pause(min(pause_s, MAX_PAUSE_S))

    def _advice(self, status: int, error: Exception) -> str:
        if status in (401, 403):
            return (
                f"{self.endpoint} refuses {self.source} ({status}). Check its name, accept any terms on its page, and "
                "set HF_TOKEN to a token that may read it"
            )
        if status == 404:
            return f"{self.endpoint} does not have {self.source}; check its name and revision"
        if status == 429:
            return f"{self.endpoint} keeps limiting the rate of requests (429). Set HF_TOKEN, or try again later"
        cause = f"it answers {status}" if status else " ".join(str(error).split())[:200] or type(error).__name__
        return f"cannot download from {self.endpoint} ({cause}); check the network or HF_ENDPOINT, and try again"
