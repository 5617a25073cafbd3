"""These fixtures provide a sample source and its hybrid. A test may modify the `own_` copies."""

import shutil

import pytest

from tests.checkpoint.by_hand import convert_quietly


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    from rigserve.checkpoint.sample.model import write_sample

    folder = tmp_path_factory.mktemp("checkpoints") / "source"
    write_sample(folder, layers=4, real_attention=False, seed=0, nvfp4=True, shards=8)
    return folder


@pytest.fixture(scope="session")
def hybrid(source):
    convert_quietly(source, source.with_name("hybrid"))
    return source.with_name("hybrid")


@pytest.fixture
def own_source(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


@pytest.fixture
def own_hybrid(hybrid, tmp_path):
    return shutil.copytree(hybrid, tmp_path / "hybrid")
