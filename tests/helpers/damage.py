"""Damaged files, for the parsers that we wrote."""

import re
import tracemalloc

from hypothesis import strategies as st

from compiler.errors import InputError
from compiler.loaders import get_model_loader_for_framework
from compiler.loaders.base import read_source
from compiler.loaders.source import LoadSettings

MAX_BYTES = 200 << 20


@st.composite
def damaged(draw, data):
    at = draw(st.integers(0, len(data) - 1))
    patch = draw(st.sampled_from([b"\xff\xff\xff\x7f", b"\xff" * 8, bytes(4)]) | st.binary(min_size=1, max_size=3))
    return draw(st.sampled_from([data[:at] + patch + data[at + len(patch) :], data[:at], data[:at] + data[at + 1 :]]))


@st.composite
def with_a_number_changed(draw, text):
    number = draw(st.sampled_from(list(re.finditer(rb"\d+", text))))
    new = draw(st.sampled_from([b"0", b"-1", b"7", b"9999999", b"99999999999", b"1e99", b"nan", b""]))
    return text[: number.start()] + new + text[number.end() :]


def assert_loads_or_is_refused(tmp_path_factory, framework, files, config=None):
    """Any failure is the clear kind, and takes little memory."""
    folder = tmp_path_factory.mktemp("damaged")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    loader = get_model_loader_for_framework(framework)(folder.iterdir(), config)
    tracemalloc.start()
    try:
        assert read_source(loader, LoadSettings()).graph.graph.output
    except InputError as error:
        assert error.exit_status == 3
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < MAX_BYTES
