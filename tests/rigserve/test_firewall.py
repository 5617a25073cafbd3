"""Test the firewall rules with real nftables, between three network namespaces."""

import shutil
import sys
from contextlib import ExitStack, closing

import pytest

from rigserve.configs.firewall import firewall_rules
from rigserve.serve_apps.protocol.service import RouterSettings
from tests import namespaces
from tests.servers import wait_for

reason = namespaces.unavailable() or (not shutil.which("nft") and "needs nftables")
pytestmark = pytest.mark.skipif(bool(reason), reason=str(reason))

LISTEN = "import socket, time; held = [socket.create_server(('', port)) for port in (8000, 29500)]; time.sleep(60)"
CONNECT = "import socket; print([p for p in (22, 8000, 29500) if not socket.socket().connect_ex(('10.77.0.1', p))])"


def test_a_stranger_reaches_only_ssh_and_the_api_and_a_host_of_the_rig_everything(tmp_path):
    namespaces.make_key(key := tmp_path / "key")
    (rules := tmp_path / "rules").write_text(firewall_rules(["10.77.0.1", "10.77.0.2"], RouterSettings(host="0.0.0.0")))
    with ExitStack() as stack:
        head, peer, stranger = hosts = [
            stack.enter_context(closing(namespaces.NamespaceHost(name, f"10.77.0.{number}", tmp_path, key, tmp_path)))
            for number, name in enumerate("abc", 1)
        ]
        for host in hosts:
            host.plug_into(head)

        def reached(host):
            return host.run(f'{sys.executable} -c "{CONNECT}"').strip()

        head.run(f'{sys.executable} -c "{LISTEN}" &')
        wait_for(lambda: reached(stranger) == "[22, 8000, 29500]", 30, "the ports to open")
        head.run(f"nft -f {rules} && nft -f {rules}")
        assert (reached(stranger), reached(peer)) == ("[22, 8000]", "[22, 8000, 29500]")
