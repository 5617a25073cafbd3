"""Test the wrapper that keeps Ray from probing cloud metadata. No Ray process starts."""

import os
from pathlib import Path

import pytest
from ray._private import services

from rigserve.cluster.runtime.privacy import no_cloud_probe, temporary_env


def test_the_api_server_alone_gets_a_home_with_a_cluster_config(monkeypatch, tmp_path):
    def start_api_server(include_dashboard, session_dir):
        return Path("~/ray_bootstrap_config.yaml").expanduser()

    monkeypatch.setattr(services, "start_api_server", start_api_server)
    before = dict(os.environ)
    with pytest.raises(RuntimeError), no_cloud_probe():
        config = services.start_api_server(False, str(tmp_path))
        assert dict(os.environ) == before
        raise RuntimeError
    assert config.is_file() and config.is_relative_to(tmp_path)
    assert services.start_api_server is start_api_server


def test_the_whole_environment_is_restored_after_a_failure(monkeypatch):
    monkeypatch.setenv("RIGSERVE_TEST_OLD", "old")
    before = dict(os.environ)
    with pytest.raises(RuntimeError), temporary_env({"RIGSERVE_TEST_OLD": "new"}):
        assert os.environ["RIGSERVE_TEST_OLD"] == "new"
        os.environ["RIGSERVE_TEST_SET_INSIDE"] = "1"
        raise RuntimeError
    assert dict(os.environ) == before
