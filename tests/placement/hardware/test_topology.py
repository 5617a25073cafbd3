import pytest

from rigserve.placement.hardware.topology import Topology

SAVED = (
    "\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m\n"
    "GPU0\t X \tSYS\tPIX\tNODE\t0-15\t0\t\tN/A\n"
    "GPU1\tSYS\t X \tSYS\tSYS\t16-31\t1\t\tN/A\n"
    "GPU2\tPIX\tSYS\t X \tNODE\t\t0\t\tN/A\n"
    "NIC0\tNODE\tSYS\tNODE\t X \t\t\t\t\n"
    "\nLegend:\n\n  X    = Self\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"
)
LINKS = (("X", "SYS", "PIX"), ("SYS", "X", "SYS"), ("PIX", "SYS", "X"))

FORMS = {
    "as saved": SAVED,
    "windows": SAVED.replace("\n", "\r\n"),
    "chat": f"Here is mine:\n```\nme@rig:~$ nvidia-smi topo -m\n{SAVED.expandtabs()}me@rig:~$\n```",
    "single spaces": "\n".join(" ".join(line.split()) for line in SAVED.splitlines()),
    "no-break spaces": SAVED.replace("\t", "\xa0\xa0"),
    "escape dropped": SAVED.replace("\x1b", ""),
    "escape spelled": SAVED.replace("\x1b", "^["),
    "quoted": "".join(f"> {line}\n\n" for line in SAVED.splitlines()),
    "markdown table": SAVED.replace("\t", " | "),
    "old driver": SAVED.replace("SYS", "SOC"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_matrix(form):
    topology = Topology.model_validate(FORMS[form])
    assert (topology.links, topology.numa) == (LINKS, (0, 1, 0))
    assert Topology.model_validate(topology.model_dump()) == topology


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("command not found", "no GPU matrix"),
        ("GPU0 GPU1\nGPU0 X PIX\n", "line 2: the matrix is cut off after 1 of 2 rows"),
        ("GPU0 GPU1\nGPU0 X PIX\nGPU1 PIX", "line 3: the row of GPU1 stops after 1 of 2"),
        ("GPU0 GPU1\nGPU0 X PIX\nGPU1 SYS X", "line 3: .* GPU1 to GPU0 is SYS, but GPU0 to GPU1 is PIX on line 2"),
        ("GPU0 GPU1\nGPU0 X PIZ\nGPU1 PIZ X", "line 2: GPU0 to GPU1 is 'PIZ'"),
        ("GPU0 GPU1\nGPU0 PIX X\nGPU1 X PIX", "X in its own column"),
        ("GPU0 GPU1\nGPU1 PIX X\nGPU0 X PIX", "expected the row of GPU0"),
        ("GPU0 X PIX\nGPU1 PIX X", "header line"),
        ("GPU0 GPU1\nGPU0 X OK\nGPU1 OK X", "topo -p2p"),
        (SAVED + SAVED, "one whole matrix"),
        (" ".join(f"GPU{index}" for index in range(65)), "limit of 64"),
    ],
)
def test_damage_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        Topology.model_validate(text)


def test_summary():
    assert Topology.model_validate(SAVED).summary() == "PIX2-SYS3"
    assert Topology.uniform(1).summary() == "single"
