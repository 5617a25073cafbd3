import json
import os

import pytest

from rigserve.common.errors import UserError
from rigserve.placement.hardware import rig as rig_module
from rigserve.placement.hardware.rig import Host, Rig, dump_rig, load_rig
from rigserve.placement.hardware.topology_text import parse_matrix
from tests.placement.examples import wired

MATRIX = "\tGPU0\tGPU1\nGPU0\t X \tPHB\nGPU1\tPHB\t X \n"
RIG = """\
# Büro rig
hosts:
  - name: a
    gpu: rtx-4090
    topology: topo.txt
"""


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "topo.txt").write_bytes(MATRIX.encode(encoding))
        (tmp_path / "rig.yaml").write_bytes(text.encode(encoding))
        return load_rig(tmp_path / "rig.yaml")

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_files_saved_on_windows(load, encoding):
    text = RIG + "    model_path: /data/modèle\n"
    assert load(text.replace("\n", "\r\n"), encoding) == load(text)


def test_rare_characters_in_utf_8_are_not_taken_for_windows_text(load):
    assert load(RIG + "    model_path: /撼该藉愧\n").hosts[0].model_path == "/撼该藉愧"


def test_values_as_people_type_them(load, tmp_path):
    keys = "    p2p: yes\n    pcie: PCIe 3.0 x8\n    model_path: glm\n    address:\n    env: {A: 0, B: 1.10, C: off}\n"
    (host,) = load(RIG.replace("name: a", "name: 010").replace("rtx-4090", "RTX 4090") + keys).hosts
    assert (host.name, host.gpu_types, host.p2p, host.pcie) == ("010", ("rtx-4090",) * 2, True, "gen3x8")
    assert (host.model_path, host.address) == (str(tmp_path / "glm"), None)
    assert host.env == {"A": "0", "B": "1.10", "C": "off"}


def test_hosts_can_share_keys_through_an_anchor(load):
    rig = load("hosts:\n  - &base {name: a, gpu: h100, topology: topo.txt, p2p: true}\n  - {<<: *base, name: b}\n")
    assert rig.hosts[1] == rig.hosts[0].model_copy(update={"name": "b"})


def test_a_host_round_trips(load):
    cards = ["h100", {"name": "h100", "memory_mib": 70_000}, {"name": "l4", "memory_mib": 22_500, "sm": 89}]
    host = wired("no", ["a0", "a0", "b0"], cards, uuids=["x", "y", "z"], env={"N": 1}, interface="eth0")
    assert host.cards[1].bandwidth_gb_s == host.cards[0].bandwidth_gb_s
    assert Host.model_validate_json(host.model_dump_json()) == host
    assert load(dump_rig(Rig(hosts=(host,)))).hosts == (host,)


def test_only_a_rig_file_refuses_a_card_listed_twice(load):
    assert wired("a", ["a0", "a0"], uuids=["x", "x"]).uuids == ("x", "x")
    with pytest.raises(UserError, match="'x' is listed twice"):
        load(RIG + "    uuids: [x, x]\n")


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RIG + "    power_cap: 160\n", r"line 6: hosts\[0\]: unknown key 'power_cap'; did you mean power_cap_w\?"),
        (RIG.replace("topology", "topolgy"), "line 5: .*did you mean topology"),
        (RIG.replace("rtx-4090", "cmp-170"), r"line 4: hosts\[0\].gpu: unknown card 'cmp-170'; did you mean cmp-170hx"),
        (RIG.replace("rtx-4090", "{name: l4, memory_mib: 24, sm: 89}"), "it is in MiB"),
        (RIG.replace("rtx-4090", "[a100, a100, a100]"), "gpu lists 3 cards but the topology has 2"),
        (RIG.replace("    gpu: rtx-4090\n", ""), r"hosts\[0\].gpu: this key is required"),
        (RIG.replace("topo.txt", "gone.txt"), "line 5: .*cannot read .*gone.txt"),
        (RIG.replace("topo.txt", "rig.yaml"), "no GPU matrix"),
        (RIG.replace("topo.txt", "|\n        GPU0\n      GPU0 X"), r"line 7: .*topology: \|2"),
        (RIG.replace("name: a", "name: my rig"), "line 3: .*not a valid name"),
        (RIG + "    memory_utilization: 97\n", "line 6: .*less than or equal to 1, but is '97'"),
        (RIG + "    power_cap_w: .nan\n", "line 6: .*power_cap_w"),
        (RIG + "    name: b\n", "line 6: the key 'name' is given twice"),
        (RIG + RIG.split("hosts:\n")[1], "two hosts are named 'a'"),
        (RIG + "\tp2p: true\n", "line 6: .*not tabs"),
        (f"```yaml\n{RIG}```", "line 1: .*code fences"),
        (MATRIX, "is a topology"),
        ("", "is empty"),
        ("- name: a\n", "should be keys and values"),
        ("hosts: []\n", "at least 1"),
        ("hosts: \x00", "rig.yaml"),
        ("hosts: " + "[" * 5000, "limit of 12 levels"),
        ("hosts: &a [*a]", "limit of 12 levels"),
        (BOMB, "limit of 20,000 values"),
        ("#" * 600_000, "limit of 512 KiB"),
        (
            "hosts:\n" + "".join(f"- {{name: h{n}, gpu: h100, topology: topo.txt}}\n" for n in range(129)),
            "limit of 256",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_mistakes_name_the_file_the_place_and_the_fix(load, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load(text)
    assert "rig.yaml" in str(caught.value)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "rig.yaml")
    with pytest.raises(UserError, match="pipe"):
        load_rig(tmp_path / "rig.yaml")


@pytest.mark.parametrize("inline", [False, True])
def test_a_topology_that_every_host_names_is_parsed_once(load, monkeypatch, inline):
    parsed = []
    monkeypatch.setattr(rig_module, "parse_matrix", lambda text: parsed.append(text) or parse_matrix(text))
    spellings = [f"&t {json.dumps(MATRIX)}", *["*t"] * 255] if inline else [f"{'./' * n}topo.txt" for n in range(256)]
    hosts = "".join(f"- {{name: h{n}, gpu: h100, topology: {each} }}\n" for n, each in enumerate(spellings))
    with pytest.raises(UserError, match="512 GPUs are more than the limit of 256"):
        load("hosts:\n" + hosts)
    assert parsed == [MATRIX]


def test_a_broken_topology_that_every_host_names_is_parsed_once(load, monkeypatch):
    parsed = []
    monkeypatch.setattr(rig_module, "parse_matrix", lambda text: parsed.append(text) or parse_matrix(text))
    with pytest.raises(UserError, match=r"hosts\[0\].topology: .*no GPU matrix"):
        load("hosts:\n" + "".join(f"- {{name: h{n}, gpu: h100, topology: rig.yaml}}\n" for n in range(9)))
    assert len(parsed) == 1


def test_a_count_stands_in_for_a_topology(load):
    counted = RIG.replace("topology: topo.txt", "count: 4")
    (apart,), (paired,) = load(counted).hosts, load(counted + "    per_switch: 2\n").hosts
    assert apart.topology.links[0] == ("X", "NODE", "NODE", "NODE")
    assert (paired.gpu_types, paired.topology.islands("PIX")) == (("rtx-4090",) * 4, [(0, 1), (2, 3)])
    assert load(dump_rig(Rig(hosts=[paired]))).hosts[0].topology == paired.topology


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("p2p: true", "number of cards as `count`"),
        ("per_switch: 2", "number of cards as `count`"),
        ("count: 0", "count: should be greater"),
        ("count: 65", "count: should be less than or equal to 64"),
        ("count: eight", "count: should be a valid integer"),
        ("count: 3\n    topology: topo.txt", "count is 3 but the topology has 2"),
        ("per_switch: 2\n    topology: topo.txt", "leave out either it or `per_switch`"),
    ],
)
def test_a_bad_count_is_named(load, keys, message):
    with pytest.raises(UserError, match=message):
        load(RIG.replace("topology: topo.txt", keys))
