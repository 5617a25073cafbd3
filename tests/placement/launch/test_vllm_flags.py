"""Holds our reading of vLLM's arguments against the installed parser, which runs in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from rigserve.common.errors import UserError
from rigserve.placement.launch.passed_args import _FLAGS
from rigserve.placement.launch.settings import HostSettings, Launch
from rigserve.placement.launch.vllm_flags import _SHORT_FLAGS, find_arguments
from rigserve.placement.plan import Assignment, Layout, Plan, Stage, StagePlacement
from rigserve.serve_apps.protocol.service import Model

pytestmark = pytest.mark.engine

SPELLINGS = {
    "max_num_batched_tokens": ["--max_num_batched=4K", "--max-num-batched-tokens 1.5k", "--max-num-b 96"],
    "kv_cache_memory_bytes": ["--kv_cache_memory 2G", "--kv-cache-memory-bytes=0.5g"],
    "tensor_parallel_size": ["-t 3", "-tp=3", "--tensor 3"],
}


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    root = Path(__file__).parents[3]
    env = os.environ | {"RIGSERVE_CPU_ENGINE": "1", "PYTHONPATH": str(root)}
    folder = tmp_path_factory.mktemp("flags")
    subprocess.run([sys.executable, __file__, folder], env=env, check=True, timeout=300)
    return json.loads((folder / "found.json").read_text())


def test_every_flag_that_we_look_for_exists(vllm):
    assert set(_FLAGS) <= set(vllm["flags"])
    assert {short: vllm["flags"][short] for short in _SHORT_FLAGS} == {
        short: vllm["flags"][flag] for short, flag in _SHORT_FLAGS.items()
    }


def test_every_name_and_abbreviation_means_to_us_what_it_means_to_vllm(vllm):
    flags, wrong = vllm["flags"], []
    watched = [flags[flag] for flag in _FLAGS]
    for typed, meaning in vllm["abbreviations"].items():
        ours = [flags[each.flag] for each in find_arguments([typed], _FLAGS)]
        if ours != [meaning] * (meaning in watched):
            wrong.append((typed, meaning, ours))
    assert (wrong, len(vllm["abbreviations"]) > 3000) == ([], True)


def test_numbers_are_read_as_vllm_reads_them(vllm):
    lines = [line for each in SPELLINGS.values() for line in each]
    assert {line: find_arguments(line.split(), _FLAGS)[0].number for line in lines} == vllm["numbers"]


def test_a_replica_refuses_stored_arguments_only_if_they_change_the_ranks(vllm):
    assert vllm["files"][0] == 3
    assert "set --tensor-parallel-size to 2, and the layout needs 1; use --tp" in vllm["files"][1]


def _with_file(path, text):
    from rigserve.serve_apps.replica.vllm_server import parse_args

    path.write_text(text)
    layout = Layout(tp=1, stages=[Stage(gpu="cpu", layers=2)], context=256)
    plan = Plan(layout=layout, assignment=Assignment(placements=[StagePlacement(host="a", gpus=[0], link="X")]))
    settings = {"a": HostSettings(address=None, interface=None, model_path="m", memory_utilization=0.9)}
    # The plan's own flags win over a file's, but an abbreviation comes after them.
    args = ["--config", str(path), *["--tensor", "2"] * ("tensor" in text)]
    model = Model(served_name="m", model="m", layout=layout, vllm_args=args)
    try:
        return parse_args(model, Launch(plan=plan, host_settings=settings, on_cpu=True), "m", {}).max_logprobs
    except UserError as error:
        return str(error)


def _ask_vllm(folder):
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    flags = {
        name: [action.dest, name in getattr(action, "negative_option_strings", ())]
        for name, action in parser._option_string_actions.items()
    }
    abbreviations = dict(flags)
    for typed in {name[:length] for name in flags for length in range(2, len(name))} - {"--", *flags}:
        if len(matches := parser._get_option_tuples(typed)) == 1:
            abbreviations[typed] = flags[matches[0][1]]
    numbers = {
        line: getattr(parser.parse_args(line.split()), name) for name, lines in SPELLINGS.items() for line in lines
    }
    files = [_with_file(folder / "flags.yaml", text) for text in ("max-logprobs: 3", "tensor-parallel-size: 2")]
    found = {"flags": flags, "abbreviations": abbreviations, "numbers": numbers, "files": files}
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    _ask_vllm(Path(sys.argv[1]))
