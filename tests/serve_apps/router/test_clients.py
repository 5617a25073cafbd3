"""The makers' own coding agents, set up only by `rigserve connect`, each read a file, edit it and run it.

`make clients` installs them. They run in a network namespace that has only loopback.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import pytest

from rigserve.models import fetch_model
from tests import namespaces
from tests.serve_apps.router.scripted import CONTEXT, FLAGS, SCRIPT_VARIABLE, call, write_model
from tests.servers import RIGSERVE, SMOLLM, Server, rigserve

CLIENTS = Path(__file__).parents[3] / ".clients"
TASK = "Mend the greeting in hello.sh, and run it."
BEFORE, AFTER = "echo helo-$((6 * 7)) | tee ran.txt", "echo hello-$((6 * 7)) | tee ran.txt"
BLOCK_TOKENS = 64

pytestmark = [
    pytest.mark.engine,
    pytest.mark.long,
    pytest.mark.skipif(bool(reason := namespaces.unavailable()), reason=str(reason)),
    pytest.mark.skipif(not CLIENTS.exists(), reason="needs `make clients`"),
]


def sessions(file):
    """Return each client's config file, command, a text that only its main prompts have, and the model's answers."""
    patch = f"*** Begin Patch\n*** Update File: hello.sh\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
    return {
        "claude-code": (
            None,
            ["claude", "--allowedTools=Read,Edit,Bash", "-p", TASK],
            "old_string",
            [
                call("Read", file_path=file) + call("Read", file_path=file.replace("hello.sh", "shot.png")),
                call("Edit", file_path=file, old_string="helo", new_string="hello"),
                call("Bash", command="sh hello.sh"),
            ],
        ),
        "codex": (
            ".codex/config.toml",
            ["codex", "exec", "--sandbox=danger-full-access", "--image=shot.png", "--", TASK],
            "exec_command",
            [
                call("exec_command", cmd="cat hello.sh"),
                call("exec_command", cmd=f"apply_patch <<'END'\n{patch}\nEND"),
                call("exec_command", cmd="sh hello.sh"),
            ],
        ),
        "opencode": (
            ".config/opencode/opencode.json",
            ["opencode", "run", TASK],
            "oldString",
            [
                call("read", filePath=file),
                call("edit", filePath=file, oldString="helo", newString="hello"),
                call("bash", command="sh hello.sh", description="Run it"),
            ],
        ),
        "aider": (
            None,
            [
                "aider",
                "--yes-always",
                "--no-auto-commits",
                "--test-cmd=sh hello.sh; exit 1",
                "--auto-test",
                "-m",
                TASK,
                "hello.sh",
            ],
            "SEARCH",
            [f"hello.sh\n```\n<<<<<<< SEARCH\n{BEFORE}\n=======\n{AFTER}\n>>>>>>> REPLACE\n```"],
        ),
    }


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    key = rigserve("keys", "add", "agent", "--key-file", folder / "keys.yaml").stdout.strip()
    options = ("--served-name", "glm-5.3", "--context", CONTEXT, "--key-file", folder / "keys.yaml", "--", *FLAGS)
    program = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *RIGSERVE, "serve")
    env = {SCRIPT_VARIABLE: str(folder / "script"), "PYTHONPATH": str(Path(__file__).parents[3])}
    model = write_model(folder / "model", fetch_model(SMOLLM))
    with Server(model, *options, program=program, CUDA_VISIBLE_DEVICES="", **env) as server:
        assert server.api.url == "http://127.0.0.1:8000"
        yield server, folder, key


@pytest.fixture
def home():
    # Codex refuses to put its helpers under /tmp.
    with tempfile.TemporaryDirectory(dir=namespaces.SCRATCH, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.mark.parametrize("client", sessions(""))
def test_a_session_of_read_edit_and_run(rig, home, client):
    from PIL import Image

    (server, folder, key), project = rig, home / "project"
    project.mkdir()
    (project / "hello.sh").write_text(f"{BEFORE}\n")
    Image.new("RGB", (8, 8)).save(project / "shot.png")
    config, command, cue, answers = sessions(str(project / "hello.sh"))[client]
    (folder / "script").write_text(json.dumps({"cues": [TASK, cue], "answers": [*answers, "It is mended."]}))
    (folder / "turns").write_text("")

    connect = f"rigserve connect {client}"
    set_up = f"mkdir -p ~/{Path(config).parent}; {connect} >~/{config}" if config else f"{connect} >~/env; . ~/env"
    script = f"git init -q; git add .; git -c user.name=t -c user.email=t commit -qm t; {set_up}; {shlex.join(command)}"
    folders = CLIENTS / "node_modules/.bin", Path(sys.executable).parent, CLIENTS / "aider/bin", os.environ["PATH"]
    env = {"HOME": str(home), "PATH": ":".join(map(str, folders)), "RIGSERVE_API_KEY": key, "PWD": str(project)}
    enter = ["nsenter", "--target", str(server.process.pid), "--net", "bash", "-ec", script]
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 150}
    done = subprocess.run(enter, cwd=project, env=env, **options)
    print(done.stdout[-3000:], done.stderr[-3000:])

    turns = [json.loads(line) for line in (folder / "turns").read_text().splitlines()]
    print([(len(turn["tokens"]), turn["cached"]) for turn in turns], turns and turns[-1]["text"][-2500:])
    assert (done.returncode, len(turns), "It is mended." in done.stdout) == (0, len(answers) + 1, True)
    assert ((project / "hello.sh").read_text(), (project / "ran.txt").read_text()) == (f"{AFTER}\n", "hello-42\n")
    assert "hello-42" in turns[-1]["text"] and any(BEFORE in turn["text"] for turn in turns[:2])
    assert ("cannot read it" in turns[-1]["text"]) == (client in ("claude-code", "codex"))
    for earlier, later in pairwise(turns):
        # aider itself rewrites its prompt from the edited file on.
        same = [one == other for one, other in zip(earlier["tokens"], later["tokens"], strict=False)]
        kept = [*same, False].index(False) if client == "aider" else len(earlier["tokens"])
        assert later["cached"] > kept - BLOCK_TOKENS > len(earlier["tokens"]) / 2
