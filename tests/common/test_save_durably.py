"""Test that a saved file, and the folder entries that lead to it, reach the disk."""

import os

from rigserve.common.files import locked, save_durably


def test_the_data_is_synced_before_the_rename_and_each_new_folder_after_it(tmp_path, monkeypatch):
    path, synced = tmp_path / "state/tuning/card.json", []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists())))
    with locked(path):
        save_durably(path, "{}")
    assert synced[:4] == [(path.stat().st_ino, False), *((each.stat().st_ino, True) for each in path.parents[:3])]
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("{}", 0o600)
