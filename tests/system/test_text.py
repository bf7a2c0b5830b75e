"""Text in each encoding that the manual lists comes back as it was written."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from compiler.system.text import decode, decode_and_name, opening_text, whole_characters

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"))


@given(TEXTS, st.sampled_from(UNICODE))
@example("5€", "utf-8")
@example("§¤§¤", "utf-8")
@example("# coding: cp1252\né", "utf-8")
@example("+/v8", "utf-8")
def test_unicode_is_never_taken_for_anything_else(text, encoding):
    assert decode(text.encode(encoding)) == text


@pytest.mark.parametrize("text", ["é", "µ,°C,±\n§§¤¤", "“a”", "1,2\n" * 100_000 + "Zoë,1\n"], ids=range(4))
def test_windows_1252(text):
    assert decode_and_name(text.encode("cp1252")) == (text, "cp1252")


def test_big_endian_utf_16():
    assert decode_and_name("\ufeffZoë".encode("utf-16-be")) == ("Zoë", "utf-16")


def test_other_bytes_are_refused():
    with pytest.raises(ValueError, match="not text in UTF-8, UTF-16, UTF-32 or Windows-1252"):
        decode(b"a\x81")
    assert opening_text(b"a\x81") == ""


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_file_may_be_cut_anywhere(encoding):
    text = "name,note\n" + "Zoë,😀 ok\n" * 5
    data = text.encode(encoding)
    for end in range(16, len(data)):
        start = decode(whole_characters(data[:end]))
        assert start and text.startswith(start)
