import pytest

from tests.oracle import Oracle, easier_to_draft


@pytest.fixture(scope="module")
def model(tiny_glm, tmp_path_factory):
    """This model mostly follows its last token, so it repeats itself until attention tips it into another loop."""
    return easier_to_draft(tiny_glm, tmp_path_factory.mktemp("easy") / "glm")


@pytest.fixture(scope="module")
def oracle(model):
    return Oracle(model)
