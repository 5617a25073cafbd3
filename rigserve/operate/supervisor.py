"""`rigserve node start --keep`: stays beside this host's Ray, and on the head brings back what was deployed."""

import json
import time
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from rigserve.cluster.checks.card_checks import check_cards
from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.cluster.host.quarantine import save_durably, state_folder
from rigserve.cluster.runtime.local import end_processes
from rigserve.cluster.runtime.running import JOINED_VARIABLE, marked
from rigserve.common.errors import StartError, UserError

_POLL_S = 5
_DASHBOARD = "http://127.0.0.1:8265"
_ANSWER_S = 60
_SETTINGS = ("proxy_location", "http_options", "target_capacity")


def is_up(head: bool) -> bool:
    return all(marked(JOINED_VARIABLE, name) for name in (("raylet", "gcs_server") if head else ("raylet",)))


def end_what_is_left(also: list[psutil.Process] | None = None) -> None:
    left = marked(JOINED_VARIABLE)
    for process in list(left):
        with suppress(psutil.Error):
            left += process.children(recursive=True)
    end_processes([*left, *(also or ())])


class _Deployer:
    """Ray forgets its applications with its head. The last config that ran is kept in a file instead."""

    def __init__(self, restoring: bool) -> None:
        self._path, self._restoring = state_folder() / "deployed.json", restoring

    def _call(self, method: str, config: object = None) -> Any:
        import httpx
        from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

        url, headers = f"{_DASHBOARD}/api/serve/applications/", get_auth_headers_if_auth_enabled({})
        try:
            reply = httpx.request(method, url, json=config, headers=headers, timeout=_ANSWER_S, trust_env=False)
            return reply.raise_for_status().json() if method == "GET" else reply.raise_for_status()
        except httpx.HTTPError as error:
            raise ConnectionError(f"Serve did not answer: {error}") from None

    def step(self) -> None:
        details = self._call("GET")
        applications = [each for each in details["applications"].values() if each.get("deployed_app_config")]
        configs, states = (
            [each["deployed_app_config"] for each in applications],
            {each["status"] for each in applications},
        )
        saved = json.loads(self._path.read_text(encoding="utf-8")) if self._path.exists() else None
        if states == {"RUNNING"}:
            self._restoring = False
            config = {key: details[key] for key in _SETTINGS if details.get(key) is not None} | {
                "applications": configs
            }
            if config != saved:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                save_durably(self._path, json.dumps(config, indent=2))
        elif not self._restoring:
            if not applications:  # The owner has shut it down.
                self._path.unlink(missing_ok=True)
        elif saved and not details["applications"]:
            print("Deploying what ran before.", flush=True)
            self._call("PUT", saved)
        elif saved and "DEPLOY_FAILED" in states and configs == saved["applications"]:
            # Serve gives a first deployment three tries, and another host may take longer than that to boot.
            self._call("DELETE")


def keep(head: bool, fresh: bool) -> None:
    """Raises `StartError` when Ray ends here, having ended what it left. `fresh` is for a Ray that we just started."""
    deployer, family = _Deployer(restoring=fresh), []
    try:
        while is_up(head):
            with suppress(psutil.Error, IndexError):
                raylet = marked(JOINED_VARIABLE, "raylet")[0]
                # Workers overwrite their environment with their titles, so they are known only by descent.
                family, node = (
                    raylet.children(recursive=True),
                    Node.model_validate_json(raylet.environ()[RECORD_VARIABLE]),
                )
                if not node.on_cpu:
                    with suppress(pynvml.NVMLError, UserError):
                        check_cards(node.host)  # A reboot would wipe a fatal Xid from the kernel's log.
            try:
                if head:
                    deployer.step()
            except (OSError, ValueError) as error:
                print(error, flush=True)
            time.sleep(_POLL_S)
        raise StartError("Ray has ended on this host")
    finally:
        end_what_is_left(family)
