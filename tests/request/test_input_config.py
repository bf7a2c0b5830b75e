import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compiler.errors import InputError
from compiler.request.compiler_options import read_options
from compiler.request.input_config import PartialSpec, config_for, read_config, resolve_inputs

CLEAN = {"data": [-1, 3, 224]}


@pytest.mark.parametrize(
    "config",
    [
        '{"data": [-1, 3, 224]}',
        "{'data':[-1,3,224]}",
        "{'data': (None, 3, 224,),}",
        r"{\"data\":[null,3,224]}",
        r'"{\"data\":[null,3,224]}"',
        "'{\"data\": [-1, 3, 224]}'",
        '\ufeff {"data": ["-1", "3", " 224"]}\r\n',
        "{data: [null, 3.0, 224]}",
        "{\u201cdata\u201d: [-1, 3, 224]}",
        {"data": (None, 3, 224)},
    ],
)
def test_ordinary_spellings(config):
    assert read_config(config).to_json() == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_file_in_any_encoding(tmp_path, encoding):
    (tmp_path / "c.json").write_bytes('{\r\n"entrée": [1, 2]\r\n}\r\n'.encode(encoding))
    assert read_config(f"@{tmp_path}/c.json").to_json() == {"entrée": [1, 2]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"a": [1, 2', "Cannot load DataInputConfig"),
        ('{"a": "x"}', "not a list"),
        ('{"a": [1], "a": [2]}', "appears twice"),
        ("7", "DataInputConfig is not dictionary or list"),
        ('{"a": [0, 3]}', "dimension 0"),
        ('{"a": [-2]}', "dimension -2"),
        ('{"a": [1.5]}', "dimension 1.5"),
        ('{"a": ["1.5"]}', "dimension '1.5'"),
        ('{"a": [true]}', "dimension True"),
        ('{"a": [NaN]}', "dimension nan"),
        ('{"a": [[1]]}', r"dimension \[1\]"),
        ('{"a": [99999999999]}', "over the limit"),
        ('{"a": [99999, 99999]}', "over the limit"),
        ('{"a": {"shape": [1], "dtype": "text"}}', "the type 'text'"),
        ("__import__('os').system('true')", "Cannot load DataInputConfig"),
        ("[" * 100_000, "Cannot load DataInputConfig"),
        ("@/no/such/file", "No such file"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_configs(config, message):
    with pytest.raises(InputError, match=message):
        read_config(config)


@given(st.text("{}[]()\"'\\,:-. 01eanul\0é", max_size=24))
def test_any_text_is_read_or_refused_clearly(text):
    try:
        config = read_config(text)
    except InputError as error:
        assert str(error).startswith("InputConfiguration: ")
    else:
        assert read_config(json.dumps(config.to_json())).inputs == config.inputs


DECLARED = {"ids": PartialSpec(("batch", "seq"), "int64"), "image": PartialSpec(("batch", 3, None), "float32")}


def test_a_config_fixes_a_named_dimension_in_every_input():
    specs = resolve_inputs(DECLARED, read_config({"ids": [4, -1]}))
    assert [spec.shape for spec in specs] == [(4, "seq"), (4, 3, "image[2]")]


def test_the_printed_config_gives_the_same_inputs():
    specs = resolve_inputs(DECLARED, read_config(None))
    assert resolve_inputs(DECLARED, read_config(json.dumps(config_for(specs)))) == specs


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"imag": [1]}, "Its inputs are: 'ids', 'image'. Did you mean 'image'"),
        ({"image": [1, 3]}, r"\[1, 3\] in DataInputConfig, but \[batch, 3, -1\]"),
        ({"image": [1, 4, 5]}, r"\[1, 4, 5\] in DataInputConfig, but \[batch, 3, -1\]"),
        ({"ids": {"shape": [1, 1], "dtype": "int32"}}, "int32 in DataInputConfig, but int64"),
        ([[1, 1], [1, 3, 5]], "a list only for PyTorch"),
    ],
)
def test_configs_that_contradict_the_model(config, message):
    with pytest.raises(InputError, match=message):
        resolve_inputs(DECLARED, read_config(config))


def test_compiler_options():
    options = read_options("{'gpu_code': 'sm_72', 'DTYPE': 'long'}")
    assert options.given == {"gpu-code": "sm_72", "dtype": "long"} and options.dtype == "long" and options.winograd
    options = read_options({"mattr": "AVX2, -fma", "output_names": "a, b", "winograd": "off", "best_iteration": 1})
    assert (options.mattr, options.output_names) == (("+avx2", "-fma"), ("a", "b"))
    assert options.best_iteration and not options.winograd
    with pytest.raises(InputError, match="Did you mean 'trt-ver'"):
        read_options({"trt-vers": "7"})
    with pytest.raises(InputError, match="must be a JSON object"):
        read_options('"--verbose 1"')
