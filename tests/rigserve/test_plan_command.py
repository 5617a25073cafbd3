import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer
import yaml
from typer.testing import CliRunner

from rigserve.cli.options import with_plan_options
from rigserve.cli.plan import plan
from rigserve.common.errors import UserError
from rigserve.placement.hardware.rig import Rig
from rigserve.placement.options import PlanOptions
from rigserve.placement.planner import plan as find_plan
from rigserve.report.svg import draw
from tests.placement.examples import LLAMA, RIGS, wired

EIGHT = [str(RIGS / "cmp8.yaml"), "--model", "glm-5.3"]


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False, env={"COLUMNS": "100"}).stdout


def rigserve(*arguments):
    command = [Path(sys.executable).with_name("rigserve"), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_json_is_printed_alone_with_the_promised_keys(tmp_path):
    done = rigserve("plan", *EIGHT, "--context", "512K", "--json", "--svg", tmp_path / "rig.svg")
    data = json.loads(done.stdout)
    assert (done.returncode, done.stderr, data["tp"], data["context"]) == (0, "", 2, 524_288)
    assert data["stages"][0].items() >= {"host": "cmp", "gpus": [0, 1], "layers": 22, "link": "PIX"}.items()
    assert data["kv_pool_tokens"] == min(stage["kv_tokens"] for stage in data["stages"])
    manual = (RIGS.parents[1] / "docs/planning.md").read_text()
    keys = {*data, *data["stages"][0], *data["predicted"], *data["runners_up"][0]}
    assert [key for key in keys if f"`{key}`" not in manual] == []
    assert ElementTree.parse(tmp_path / "rig.svg").getroot().tag.endswith("svg")


def test_a_mistake_is_one_message_and_status_2():
    done = rigserve("plan", *EIGHT, "--layers", "1,2", "--json")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_the_table_has_every_section():
    text = invoke(plan, *EIGHT, "--tp", "2")
    for part in ("62-77 +MTP", "█▓", "ms per step", "Bottlenecks", "starts on an indexer layer", "for prefill"):
        assert part in " ".join(text.replace("▒", "").split())


def test_the_legend_defines_only_the_terms_that_appear():
    def terms(*flags):
        legend = invoke(plan, *EIGHT, "--tp", "2", *flags).partition("\nTerms")[2]
        return [line.split("  ")[0] for line in legend.splitlines() if line[:1].strip()]

    assert terms("--dcp", "2", "--mtp", "2") == ["TP", "PP", "DCP", "MTP", "PipeSpec", "KV pool"]
    assert terms("--mtp", "0", "--max-seqs", "1") == ["TP", "PP", "KV pool"]


def test_the_picture_shows_every_card_and_keeps_text_as_text():
    rig = Rig(hosts=(wired("a", ["a0", "b0", "a0", "b0", "b1"]), wired("spare", ["a0"])))
    proposal = find_plan(rig, LLAMA, PlanOptions(tp=2, layers=(20, 12)))
    root = ElementTree.fromstring(draw(rig, proposal, "<script>&\x07"))
    texts = [element.text for element in root.findall("{*}text")]
    assert texts[0].startswith("<script>&?: TP2 x PP2")
    assert [text[4:] for text in texts if text.startswith("GPU ")] == list("021340")
    assert (texts.count("idle"), texts.count("layers 20-31"), texts.count("switch (PIX)")) == (2, 2, 2)


def test_flags_become_options():
    @with_plan_options
    def show(options: PlanOptions, name: str = "x") -> None:
        print(name, options.model_dump_json(exclude_defaults=True))

    flags = "--name y --context 131,072 --hosts a,b --no-pipespec"
    shown = invoke(show, *flags.split(), "--layers", "17, 13")
    assert shown == 'y {"layers":[17,13],"hosts":["a","b"],"pipespec":false,"context":131072}\n'


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dcp 9", "less than or equal to 8"),
        ("--pipespec --mtp 0", "needs"),
        ("--context-drafts --mtp 0", "--context-drafts needs drafts"),
        ("--context-drafts --no-pipespec", "needs PipeSpec"),
        ("--layers 78,0", "1 or more"),
        ("--layers a,b", "1 or more"),
        ("--tp 0", "--tp should be greater than or equal to 1"),
        ("--context 1.5M", "number of tokens"),
        ("--tp 2 --svg /dev/null/rig.svg", "cannot write"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(UserError, match=message):
        invoke(plan, *EIGHT, *flags.split())


def test_launch_gives_vllms_flags_and_each_hosts_environment(tmp_path):
    rig = yaml.safe_load((RIGS / "cmp8-blackwell2.yaml").read_text())
    rig["hosts"][0] |= {"interface": "eth1", "env": {"NOTE": "it's $(quoted)", "FLASHINFER_NO_DOWNLOAD": ""}}
    rig["hosts"][1]["topology"] = str(RIGS / "two-switches.topo.txt")
    (tmp_path / "rig.yaml").write_text(yaml.safe_dump(rig))
    asked = [str(tmp_path / "rig.yaml"), "--model", "glm-5.3", "--tp", "2", "--layers", "30,12,12,12,12"]
    assert "launch" not in json.loads(invoke(plan, *asked, "--json"))

    launch = json.loads(invoke(plan, *asked, "--launch", "--json"))["launch"]
    assert {"--pipeline-parallel-size=5", "--moe-backend=marlin", "--tool-call-parser=glm47"} <= set(
        launch["vllm_args"]
    )
    names = ("VLLM_HOST_IP", "GLOO_SOCKET_IFNAME", "FLASHINFER_NO_DOWNLOAD", "VLLM_PP_LAYER_PARTITION")
    assert {host: [env.get(name) for name in names] for host, env in launch["env"].items()} == {
        "bw": ["192.0.2.11", "eth1", "", "30,12,12,12,12"],
        "cmp": ["192.0.2.10", None, "1", "30,12,12,12,12"],
    }
    flags, first_host, _ = invoke(plan, *asked, "--launch").partition("vLLM's flags")[2].split("\n\n")
    assert shlex.split(flags) == launch["vllm_args"]
    assert dict(word.split("=", 1) for word in shlex.split(first_host.partition("\n")[2])) == launch["env"]["bw"]


def write_rig(path, gpu, count):
    path.write_text(yaml.safe_dump({"hosts": [{"name": "a", "gpu": gpu, "count": count}]}))
    return str(path)


def test_sessions_and_the_models_sizes_are_in_the_json():
    data = json.loads(invoke(plan, EIGHT[0], "--model", "deepseek-v4-flash", "--sessions", "5 x 200K", "--json"))
    assert (data["model"]["kv_bytes_per_token"], data["model"]["kv_cache"], data["runnable"]) == (3850.25, "fp8", False)
    assert list(data["predicted"]["sessions"].items())[:2] == [("count", 5), ("context", 204_800)]
    assert data["predicted"]["sessions"].keys() == {"count", "context", "decode_tok_s", "first_token_s"}
    assert set(data["error"].values()) == {None}


@pytest.mark.parametrize(
    ("value", "message"), [("5", "like 5x200K"), ("0x1K", "conversations should be greater"), ("5xlots", "'lots'")]
)
def test_bad_sessions(value, message):
    with pytest.raises(UserError, match=message):
        invoke(plan, *EIGHT, "--sessions", value)


def test_a_figure_that_no_published_run_backs_has_no_error_bar():
    text = invoke(plan, EIGHT[0], "--model", "glm-5.3-flash", "--kernels", "stock")
    assert ("±" in text, text.count("(not checked)"), "It cannot run on this rig" in text) == (False, 4, True)


def test_without_a_model_the_presets_that_fit_are_listed(tmp_path):
    table, _, notes = invoke(plan, write_rig(tmp_path / "one.yaml", "cmp-170hx-74sm", 1)).partition("\n\n")
    assert [row.split()[:5] for row in table.splitlines()[3:]] == [
        [name, "TP1", "x", "PP1", "262,144"] for name in ("qwen3-next-80b", "qwen3.8-27b")
    ]
    assert "glm-5.3," in notes


def test_rigs_are_set_side_by_side_with_the_reason_where_one_is_too_small(tmp_path):
    small = write_rig(tmp_path / "[bold]small.yaml", "cmp-170hx-40gb", 8)
    first, second = json.loads(invoke(plan, small, *EIGHT, "--json"))["plans"]
    assert (first["rig"], first["plan"], "does not fit" in first["refusal"]) == (small, None, True)
    assert second["plan"] == json.loads(invoke(plan, *EIGHT, "--json")) | {"runners_up": []}
    assert "[bold]small.yaml has no plan" in invoke(plan, small, *EIGHT).replace("\n", "")
    with pytest.raises(UserError, match="need one rig file and --model"):
        invoke(plan, small, *EIGHT, "--launch")
