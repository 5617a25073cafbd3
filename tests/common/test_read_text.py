"""Test that `read_text` decodes the files that people save from terminals and editors."""

import pytest

from rigserve.common.errors import UserError
from rigserve.common.files import read_text

COLOURED_MATRIX = "\t\x1b[4mGPU0\x1b[0m\nGPU0\t X "


def read(folder, data):
    (folder / "file").write_bytes(data)
    return read_text(folder / "file", 4096)


@pytest.mark.parametrize("end", ["", "\n"], ids=["as it is", "one byte longer"])
@pytest.mark.parametrize("text", ["", COLOURED_MATRIX, "\x1b[4mfür", '{"prompt": "皔鞮泽猩"}', "蚪邻潗嗸.safetensors"])
def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path, text, end):
    assert read(tmp_path, (text + end).encode()) == text + end


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["# Büro\r\nmodel_path: /data/modèle\r\n", "é", COLOURED_MATRIX + "für"])
def test_files_saved_on_windows(tmp_path, text, encoding):
    assert read(tmp_path, text.encode(encoding)) == text


def test_bytes_in_no_encoding_are_refused(tmp_path):
    with pytest.raises(UserError, match="is not a text file"):
        read(tmp_path, b"\x81\x8d\x90")
