"""Stands in for the Hugging Face hub's server, for its real client. It serves folders, and can misbehave on cue."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY = "maker/tiny-nvfp4"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def _sibling(path):
    data = path.read_bytes()
    blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
    large = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return {"rfilename": path.name, "size": len(data), "blobId": blob} | ({"lfs": large} if len(data) > 99_999 else {})


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def _reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._reply(401)
        commits = {commit_of(folder): folder for folder in hub.revisions} | {"main": hub.revisions[-1]}
        if asked := re.fullmatch(rf"/api/models/{REPOSITORY}(?:/revision/(.+))?", path):
            if folder := commits.get(asked[1] or "main"):
                info = {"id": REPOSITORY, "sha": commit_of(folder), "gated": bool(hub.token)}
                return self._reply(200, json.dumps(info | {"siblings": list(map(_sibling, folder.iterdir()))}).encode())
        elif re.match(rf"/{REPOSITORY}/resolve/", path):
            return self._reply(302, Location=f"/storage{self.path}")
        elif asked := re.fullmatch(rf"/storage/{REPOSITORY}/resolve/(\w+)/(.+)", path):
            return self._file(hub, commits[asked[1]] / asked[2])
        return self._reply(404)

    def _file(self, hub, file):
        start, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"]).groups())
        data = file.read_bytes()
        part, is_download = data[start : last + 1], file.suffix == ".safetensors" and last + 1 == len(data)
        hub.downloads += [(file.name, start)] * is_download
        fault = hub.faults.pop(0) if is_download and hub.faults else None
        if isinstance(fault, int):
            return self._reply(fault, Retry_After=0)
        if fault == "no ranges":
            return self._reply(200, data)
        if fault == "corrupt":
            part = part[:-1] + bytes([part[-1] ^ 1])
        return self._reply(206, part[: len(part) // 2] if fault == "cut" else part, len(part))


class FakeHub(ThreadingHTTPServer):
    """`faults` lists what happens to the next downloads of shards: a status, `cut`, `corrupt` or `no ranges`."""

    def __init__(self, *revisions, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.url, self.revisions, self.token = f"http://{host}:{self.server_port}", list(revisions), None
        self.faults, self.downloads, self.requests = [], [], 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, address):
        """Ignore a client that has hung up."""

    def use(self, monkeypatch):
        """Point this process's client at the stand-in. It has read its variables already."""
        from huggingface_hub import constants

        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("rigserve.checkpoint.hub.FIRST_PAUSE_S", 0.001)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        return self

    @property
    def env(self):
        return {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "*"}

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
