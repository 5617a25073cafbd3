"""Test the command as a user meets it: mistakes, the base install, and commands that start no engine."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import rigserve as package
import rigserve.app
from tests.servers import rigserve as run

ROOT = Path(__file__).parents[2]
TWO_HOSTS = ROOT / "ray_configs/rigs/cmp8-blackwell2.yaml"


def refusal(*args):
    done = run(*args, CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Traceback" not in done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("serve nobody/nothing --port 0", "cannot get the model 'nobody/nothing'"),
        ("serve glm-5.3 --port 0", "is a preset, with no weights"),
        ("serve MODEL --port 0 --layers 4,5", "8"),
        ("serve MODEL --port 0 --tp 3", "heads"),
        ("serve MODEL --port 0 --host 0.0.0.0", "--allow-no-keys"),
        ("serve MODEL --port 0 --key-file /no/keys.yaml", "/no/keys.yaml"),
        ("serve MODEL -- --max-model-len 5", "use --context"),
        (f"serve MODEL --port 0 --rig {TWO_HOSTS}", "see `rigserve configs`"),
        (f"dry-run {TWO_HOSTS} --model glm-5.3 --replicas 2", "holds 1 replica(s)"),
        ("node start", "either --head or --address"),
        ("node start --head", "no NVIDIA card"),
        ("checkpoint sample MODEL", "is not empty"),
        ("configs", "give RIG, --model and --out"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(tiny_glm, args, message):
    lines = refusal(*args.replace("MODEL", str(tiny_glm)).split()).splitlines()
    assert len(lines) == 1
    assert message in lines[0]


def test_a_chosen_port_is_kept_for_the_router():
    from rigserve.embedded import free_port, listen

    port = free_port(0)
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    with listen("127.0.0.1", port) as router:
        assert router.getsockname()[1] == port


def test_a_busy_port_is_named(tiny_glm):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            refusal("serve", tiny_glm, "--port", port)
            == f"rigserve: port {port} is in use; choose another with --port\n"
        )


@pytest.mark.engine
@pytest.mark.long
def test_an_argument_that_vllm_refuses_is_the_users_mistake(tiny_glm):
    assert "unrecognized arguments: --no-such-flag" in refusal("serve", tiny_glm, "--port", 0, "--", "--no-such-flag")


@pytest.mark.engine
def test_dry_run_prints_what_ray_granted():
    done = run("dry-run", TWO_HOSTS, "--model", "glm-5.3", "--tp", 2, "--layers", "30,12,12,12,12", "--json")
    assert done.returncode == 0, done.stderr
    (replica,) = json.loads(done.stdout)["replicas"]
    assert [(stage["host"], stage["gpus"], stage["layers"]) for stage in replica["stages"]] == [
        ("bw", [0, 1], 30),
        *(("cmp", [first, first + 1], 12) for first in (0, 2, 4, 6)),
    ]


def test_the_base_commands_load_neither_ray_torch_nor_vllm(tmp_path):
    script = f"""
import sys
import rigserve.app
from rigserve.cli.main import app
app(["plan", "{TWO_HOSTS}", "--model", "glm-5.3", "--json"], standalone_mode=False)
app(["configs", "{TWO_HOSTS}", "--model", "glm-5.3", "--out", "{tmp_path}"], standalone_mode=False)
app(["configs", "--check", "{tmp_path}/glm53.yaml"], standalone_mode=False)
sys.exit(", ".join({{"ray", "torch", "triton", "vllm", "psutil"}} & set(sys.modules)) or None)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert yaml.safe_load((tmp_path / "cluster.yaml").read_text())["provider"]["type"] == "local"


def test_the_public_names_are_the_declared_ones():
    assert (package.__all__, rigserve.app.__all__) == (["__version__"], ["build"])


def test_the_constraints_pin_versions_and_name_no_address():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert "vllm==0.35.0" in lines
    assert not [line for line in lines if "==" not in line or "/" in line]


def test_ctrl_c_while_the_command_exits_prints_no_traceback():
    code = "import atexit, signal; atexit.register(signal.raise_signal, 2); from rigserve.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (-2, "")
