"""Keep each host's download progress, and the router's URL, in Ray's key-value store for `rigserve status`."""

from ray.experimental import internal_kv

_DOWNLOADS, _URLS = "rigserve/downloads/", "rigserve/urls/"


def _read(prefix: str) -> dict[str, str]:
    found = {key: internal_kv._internal_kv_get(key) for key in internal_kv._internal_kv_list(prefix)}
    return {key.decode().removeprefix(prefix): value.decode() for key, value in found.items() if value}


def report_download(host: str, line: str) -> None:
    """Record a host's latest line of progress. An empty one ends its download."""
    internal_kv._internal_kv_put(_DOWNLOADS + host, line)


def read_downloads() -> dict[str, str]:
    return _read(_DOWNLOADS)


def report_url(application: str, url: str) -> None:
    internal_kv._internal_kv_put(_URLS + application, url)


def read_urls() -> dict[str, str]:
    return _read(_URLS)
