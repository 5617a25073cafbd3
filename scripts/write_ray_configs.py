"""Rewrite the ready files in ray_configs/. Run it from the repository's root, as `make configs` does."""

from rigserve.cli.main import app

_COMMON = "--model glm-5.3 --tp 2 --mtp 2 --max-seqs 8 --ssh-user rig"
_CMPS = "--layers 22,20,20,16 --kv-cache int8"

COMMANDS = {
    "ray_configs": f"ray_configs/rigs/cmp8-blackwell2.yaml {_COMMON} --layers 30,12,12,12,12 --context 524288",
    "ray_configs/cmp8": f"ray_configs/rigs/cmp8.yaml {_COMMON} {_CMPS} --context 524288",
    "ray_configs/cmp8-no-p2p": f"ray_configs/rigs/cmp8-no-p2p.yaml {_COMMON} {_CMPS} --context 524288",
    "ray_configs/fleet": f"ray_configs/rigs/fleet.yaml {_COMMON} {_CMPS} --context 524288 --max-replicas 8",
    "ray_configs/cmp4-flash": (
        "ray_configs/rigs/cmp4.yaml --model glm-5.3-flash --tp 1 --layers 13,12,12,8 --mtp 3 "
        "--context 1M --ssh-user rig"
    ),
    "ray_configs/blackwell4": (
        "ray_configs/rigs/blackwell4.yaml --model glm-5.2-exl3 --dcp 4 --kv-cache nvfp4 --mtp 1 --context 524288 "
        "--ssh-user rig"
    ),
}
"""The arguments of `rigserve configs`, by the folder that they fill."""

if __name__ == "__main__":
    for folder, arguments in COMMANDS.items():
        app(["configs", *arguments.split(), "--out", folder], standalone_mode=False)
