"""Test that every escape in a YAML file gives either well-formed text or a message with its line."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from rigserve.common.errors import UserError
from rigserve.common.yaml_file import load_yaml


class Names(BaseModel):
    names: dict[str, str]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "file.yaml"

    def load(text):
        path.write_text(text)
        return load_yaml(path, Names).names

    return load


@pytest.mark.parametrize("entry", ['a: "secret{}"', '"secret{}": a'])
@pytest.mark.parametrize("escape", [r"\U00110000", r"\UFFFFFFFF", r"\ud800", r"\U0000dfff", r"\udc00\ud800", r"\0"])
def test_an_escape_that_is_no_character_is_refused_by_its_line_and_the_value_is_not_shown(load, entry, escape):
    with pytest.raises(UserError, match=r"line 2: .*escape") as caught:
        load(f"names:\n  {entry.format(escape)}\n")
    assert "secret" not in str(caught.value)


def test_a_directive_with_a_huge_number_is_refused(load):
    with pytest.raises(UserError, match="line 1"):
        load(f"%YAML 1.{'1' * 5000}\n---\nnames: {{}}")


@given(st.text(st.characters(min_codepoint=1, codec="utf-8"), max_size=20))
def test_text_that_json_has_escaped_is_read_back(load, text):
    names = {f"{text}😀": text}
    assert load(json.dumps({"names": names})) == names
