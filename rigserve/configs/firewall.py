"""Write the nftables rules for a rig.

vLLM, Gloo and NCCL take no secret and let the kernel pick their ports, so the rules shut every TCP port to other
machines, except for SSH and the API.
"""

from collections.abc import Sequence

from rigserve.serve_apps.protocol.service import RouterSettings, is_loopback


def firewall_rules(addresses: Sequence[str], router: RouterSettings) -> str:
    """Return the rules, which are the same for every host."""
    api = "" if is_loopback(router.host) else f'        tcp dport {router.port} accept comment "the API"\n'
    return f"""\
# For `nft -f` on every host. Written by `rigserve configs`.
# Other machines can then open no TCP port but those below. Add any that you need, such as SSH on another port.
# If a host's `interface` has another address than the rig file gives, add that to `hosts`.
table inet rigserve
delete table inet rigserve
table inet rigserve {{
    set hosts {{
        type ipv4_addr
        elements = {{ {", ".join(addresses)} }}
    }}
    chain input {{
        type filter hook input priority filter; policy accept;
        iif lo accept
        ip saddr @hosts accept
        tcp dport 22 accept comment "SSH"
{api}        tcp flags & (syn | ack) == syn reject with tcp reset
    }}
}}
"""
