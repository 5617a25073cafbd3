"""Supervise this host's Ray for `rigserve node start --keep`, and on the head redeploy what ran before a restart."""

import json
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
import pynvml

from rigserve.cluster.checks.card_checks import check_cards
from rigserve.cluster.host.node import RECORD_VARIABLE, Node
from rigserve.cluster.host.quarantine import record_xids
from rigserve.cluster.runtime.local import end_processes
from rigserve.cluster.runtime.running import JOINED_VARIABLE, find_marked
from rigserve.common.errors import StartError, UserError
from rigserve.common.files import parse_json, read_bytes, save_durably, state_folder, sync_folder
from rigserve.placement.hardware.rig import Host

_POLL_S = 5
_DASHBOARD = "http://127.0.0.1:8265"
_ANSWER_S = 60
_CONFIG_BYTES = 16 << 20
_SETTINGS = ("proxy_location", "http_options", "target_capacity")


def is_up(head: bool) -> bool:
    """Say whether this host's raylet is running, and on the head also Ray's GCS server."""
    return all(find_marked(JOINED_VARIABLE, name) for name in (("raylet", "gcs_server") if head else ("raylet",)))


def end_leftovers(also: list[psutil.Process] | None = None) -> None:
    """Kill the processes that `rigserve node start` started, their descendants, and the processes in `also`."""
    left = find_marked(JOINED_VARIABLE)
    for process in list(left):
        with suppress(psutil.Error):
            left += process.children(recursive=True)
    end_processes([*left, *(also or ())])


def _call_serve(method: str, config: object = None) -> Any:
    """Call Serve's REST API on this host's dashboard. Raise `ConnectionError` if the call fails."""
    import httpx
    from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

    url, headers = f"{_DASHBOARD}/api/serve/applications/", get_auth_headers_if_auth_enabled({})
    try:
        reply = httpx.request(method, url, json=config, headers=headers, timeout=_ANSWER_S, trust_env=False)
        return reply.raise_for_status().json() if method == "GET" else reply.raise_for_status()
    except httpx.HTTPError as error:
        raise ConnectionError(f"Serve did not answer: {error}") from None


class _Redeployer:
    """Ray loses its applications when its head ends, so this saves the last config that ran and deploys it again."""

    def __init__(self, restoring: bool) -> None:
        self._path, self._restoring = state_folder() / "deployed.json", restoring

    def _saved(self) -> dict[str, Any] | None:
        """Return the saved config, or None if there is none. Raise `UserError` if its file is damaged."""
        if not self._path.exists():
            return None
        try:
            saved = parse_json(read_bytes(self._path, _CONFIG_BYTES), self._path)
            if not isinstance(saved.get("applications"), list):
                raise UserError(f"{self._path} lists no applications")
        except UserError as error:
            raise UserError(
                f"What ran before cannot be deployed again, because {error}. "
                "Run `serve deploy`; the file is replaced once that config runs."
            ) from None
        return saved

    def _save(self, config: dict[str, Any]) -> None:
        with suppress(UserError):
            if config == self._saved():
                return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        save_durably(self._path, json.dumps(config, indent=2))

    def step(self) -> None:
        """Poll Serve once, and then save, forget or deploy the config.

        A config is saved once all its applications run. Until that first happens on a new Ray, we are restoring: an
        empty Serve gets the saved config. Afterwards, an empty Serve means that the user has shut it down.
        """
        details = _call_serve("GET")
        applications = [each for each in details["applications"].values() if each.get("deployed_app_config")]
        configs = [each["deployed_app_config"] for each in applications]
        states = {each["status"] for each in applications}
        if states == {"RUNNING"}:
            self._restoring = False
            config = {key: details[key] for key in _SETTINGS if details.get(key) is not None}
            self._save(config | {"applications": configs})
        elif not self._restoring:
            if not applications and self._path.exists():  # The user has shut it down.
                self._path.unlink()
                sync_folder(self._path.parent)
        elif (saved := self._saved()) and not details["applications"]:
            print("Deploying what ran before.", flush=True)
            _call_serve("PUT", saved)
        elif saved and "DEPLOY_FAILED" in states and configs == saved["applications"]:
            # Serve gives a first deployment three tries, and another host may take longer than that to boot.
            # Once the failed deployment is deleted, a later step deploys it again.
            _call_serve("DELETE")


class _CardWatch:
    """This records fatal Xids and lost cards, before a reboot wipes the kernel's log."""

    def __init__(self) -> None:
        self._check = threading.Thread()

    def step(self, host: Host) -> None:
        """Check the cards in a thread. While a hung driver holds that thread, read only the kernel's log."""
        if self._check.is_alive():
            with suppress(UserError):
                record_xids()
            return
        self._check = threading.Thread(target=self._check_cards, args=[host], name="check cards", daemon=True)
        self._check.start()
        self._check.join(_POLL_S)

    @staticmethod
    def _check_cards(host: Host) -> None:
        with suppress(pynvml.NVMLError, UserError):
            check_cards(host)


def supervise(head: bool, fresh: bool) -> None:
    """Watch Ray until it ends on this host, then kill its leftover processes and raise `StartError`.

    `fresh` says that we have just started this Ray, so the saved config should be deployed again.
    """
    redeployer, workers, reported = _Redeployer(restoring=fresh), [], ""
    cards = _CardWatch()
    try:
        while is_up(head):
            with suppress(psutil.Error, IndexError):
                raylet = find_marked(JOINED_VARIABLE, "raylet")[0]
                # Workers overwrite their environment with their titles, so we can find them only as its descendants.
                workers = raylet.children(recursive=True)
                node = Node.model_validate_json(raylet.environ()[RECORD_VARIABLE])
                if not node.on_cpu:
                    cards.step(node.host)
            try:
                if head:
                    redeployer.step()
                reported = ""
            except (OSError, ValueError, UserError) as error:
                if str(error) != reported:
                    print(reported := str(error), flush=True)
            time.sleep(_POLL_S)
        raise StartError("Ray has ended on this host")
    finally:
        end_leftovers(workers)
