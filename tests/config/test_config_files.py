import json
import os
import time

import pytest
import yaml

import fp8inductor
from fp8inductor.core.options import parse
from tests.helpers import our_warnings

TORCHAO = """\
compute_environment: LOCAL_MACHINE
mixed_precision: fp8
fp8_config:
  backend: AO
  pad_inner_dim: true
  enable_fsdp_float8_all_gather: false
"""
ENGINE = """\
mixed_precision: fp8
fp8_config:
  backend: TE
  amax_history_len: 1024
  fp8_format: E4M3
  override_linear_precision: [false, false, true]
  use_autocast_during_eval: true
"""
TITAN = """\
[job]
description = "a run"  # a comment

[model]
flavor = "405B"
converters = ["quantize.linear.float8"]

[quantize.linear.float8]
enable_fsdp_float8_all_gather = true
precompute_float8_dynamic_scale_for_fsdp = true
filter_fqns = ["output", "attention.wK", "auto_filter_small_kn"]
"""


def options(recipe="tensorwise", gather=False):
    return {"recipe": recipe, "fp8_all_gather": gather}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        monkeypatch.delenv(variable)

    def run(content, name="config.yaml"):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(data)
        with our_warnings() as said:
            loaded = fp8inductor.load_options(name)
        parse(loaded)
        return loaded, said

    return run


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (TORCHAO, options()),
        ("mixed_precision: fp8", options(gather=True)),
        ("mixed_precision: fp8\nfp8_config: {}", options(gather=True)),
        ("enable_fp8_training: True", options(gather=True)),
        ("enable_fp8_training: True\nfp8_recipe_name: null", options(gather=True)),
        ("enable_fp8_training: True\nfp8_recipe_name: tensorwise", options()),
        ("enable_fp8_training: True\nfp8_recipe_name: rowwise\nout: ${dir}/x", options("rowwise")),
        ("base_model: a/b\nbf16: auto\nfp8: true", options()),
        ("fp8: true\nfp8_enable_fsdp_float8_all_gather: true", options(gather=True)),
        ("fp8: true\nfp8_config:\n  recipe: rowwise", options("rowwise")),
    ],
)
def test_each_tools_defaults(load, content, expected):
    assert load(content) == (expected, [])


@pytest.mark.parametrize(
    "content",
    [
        TORCHAO.encode("utf-8-sig"),
        TORCHAO.encode("utf-16"),
        TORCHAO.replace("\n", "\r\n"),
        TORCHAO.upper(),
        TORCHAO.replace("false", "'False'").replace("true", '"yes"'),
        f"# caf\xe9\n---\n{TORCHAO}".encode("latin-1"),
        json.dumps(yaml.safe_load(TORCHAO), indent="\t"),
        "base: &b {enable_fsdp_float8_all_gather: no}\nmixed_precision: fp8\nfp8_config: {<<: *b}",
        TORCHAO + "other: !!python/object/apply:os.abort []",
    ],
    ids=["bom", "utf-16", "crlf", "case", "quotes", "latin-1", "json", "merge", "tag"],
)
def test_files_as_people_save_them(load, content):
    assert load(content) == (options(), [])


def test_settings_without_an_equivalent_say_what_runs_instead(load):
    loaded, said = load(ENGINE)
    assert loaded == options()
    assert len(said) == 4
    for place, instead in [
        ("line 3: backend", "tensorwise"),
        ("line 4: amax_history_len", "current amax"),
        ("line 5: fp8_format", "e5m2"),
        ("line 6: override_linear_precision", "rowwise_with_gw_hp"),
    ]:
        assert any(place in message and instead in message for message in said), said


def test_mxfp8_is_read_under_the_backend_that_has_it(load):
    loaded, said = load(ENGINE + "  use_mxfp8_block_scaling: true")
    assert loaded == options("mxfp8")
    assert len(said) == 3 and not any("tensorwise" in x or "fp8_format" in x for x in said)
    assert load(ENGINE + "  use_mxfp8_block_scaling: false")[0] == options()
    loaded, (message,) = load(TORCHAO + "  use_mxfp8_block_scaling: true")
    assert loaded == options() and "recipe='mxfp8'" in message


def test_accelerates_variables_win(load, monkeypatch):
    monkeypatch.setenv("ACCELERATE_FP8_ENABLE_FSDP_FLOAT8_ALL_GATHER", "True")
    monkeypatch.setenv("ACCELERATE_FP8_MARGIN", "0")
    assert load(TORCHAO) == (options(gather=True), [])
    monkeypatch.setenv("ACCELERATE_FP8_BACKEND", "TE")
    assert any("ACCELERATE_FP8_MARGIN has no" in message for message in load(TORCHAO)[1])


@pytest.mark.parametrize(
    "content",
    [
        "mixed_precision: 'no'",
        TORCHAO.replace(": fp8", ": bf16"),
        "enable_fp8_training: 0",
        "fp8: false",
        "distributed_type: FSDP",
        "base_model: a/b",
        "model: {_component_: torchtune.models.llama3.llama3_8b}",
    ],
)
def test_a_file_with_fp8_off_says_so(load, content):
    loaded, (message,) = load(content)
    assert loaded == {"exclude": ["*"]}
    assert "config.yaml" in message and "switched off" in message


def test_axolotls_settings_without_an_equivalent_are_named(load):
    loaded, said = load("fp8: true\nfp8_backend: te\nfp8_config: {margin: 1}")
    assert loaded == options()
    assert "line 2: fp8_backend has no" in said[0] and "line 3: margin has no" in said[1]


@pytest.mark.parametrize("content", ["a: 1", "model: {fp8: hybrid}", "model: a\nprecision: fp8"])
def test_another_tools_file_is_refused(load, content):
    with pytest.raises(ValueError, match=r"config\.yaml is not a config of accelerate, axolotl"):
        load(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: [1\nc: 2\n", "line 3: malformed YAML"),
        ("a:\n\tb: 1", "line 2: malformed YAML"),
        (TORCHAO.replace("true", "maybe"), "line 5: pad_inner_dim must be true or false"),
        ("enable_fp8_training: 1\nfp8_recipe_name: rows", "line 2: fp8_recipe_name must be one of"),
        ("mixed_precision: [fp8]", "line 1: mixed_precision must be a single value"),
        ("mixed_precision: fp8\nfp8_config: AO", "line 2: fp8_config must hold"),
        ("- a\n- b", "line 1: the file must hold"),
        ("", "line 1: the file is empty"),
        (b"a: 1\n\0\1", "line 2: this is not text"),
        ("a: " + "[" * 2000, "line 1: malformed YAML"),
        ("a: 1\n" * 10**6, r"line \d+: the file is too large"),
        ("fp8: hybrid", "line 1: fp8 must be true or false"),
        ('a: 1\nb: "\\UFFFFFFFF"', "line 2: malformed YAML: an escape"),
        ('a: "\\U00110000"', "line 1: malformed YAML: an escape"),
        (f"%YAML 1.{'1' * 5000}\n---\na: 1", "line 1: malformed YAML"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_named_with_its_line(load, content, message):
    with pytest.raises(ValueError, match=f"config.yaml, {message}"):
        load(content)


@pytest.mark.parametrize(
    "content",
    [
        "a: [" + ("[" * 300 + "]" * 300 + ",") * 400 + "]",
        "a: [" + ("[" * 30 + "]" * 30 + ",") * 4000 + "]",
        "a: [" + ("{a: " * 200 + "}" * 200 + ",") * 240 + "]",
        "".join(" " * depth + "a:\n" for depth in range(200)),
        "a:\n" + ("- " * 200 + "\n") * 600,
    ],
    ids=["deep", "many", "braces", "indentation", "dashes"],
)
def test_nesting_is_refused_quickly(load, content):
    start = time.process_time()
    with pytest.raises(ValueError, match=r"config\.yaml, line \d+: malformed YAML: .* more than"):
        load(content)
    assert time.process_time() - start < 3


def test_aliases_are_not_expanded(load):
    lines = [f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60)]
    start = time.monotonic()
    loaded = load("\n".join(["a0: &a0 {enable_fp8_training: true}", *lines, "<<: *a60"]))
    assert loaded == (options(gather=True), [])
    assert time.monotonic() - start < 5


@pytest.mark.parametrize(
    "content",
    [
        TITAN,
        TITAN.replace("\n", "\r\n").encode("utf-8-sig"),
        TITAN.encode("utf-16"),
        TITAN.replace("quantize.linear.", ""),
        TITAN.replace('= ["', '= "').replace('"]', '"').replace('", "', ","),
    ],
    ids=["clean", "bom and crlf", "utf-16", "0.1", "commas"],
)
def test_torchtitans_toml(load, content):
    expected = options(gather=True) | {"exclude": ["*output*", "*attention.wK*"]}
    assert load(content, "Llama3_405b.TOML") == (expected, [])


def titan(*converters, table=""):
    return f"model.converters = {json.dumps(converters)}\n{table}"


LINEAR, EXPERTS = "quantize.linear.float8", "quantize.grouped_mm.float8"


@pytest.mark.parametrize(
    ("content", "expected", "remark"),
    [
        (titan(LINEAR), options(), None),
        (titan(LINEAR, table=f"{LINEAR}.recipe_name = 'rowwise'"), options("rowwise"), None),
        (titan("quantize.linear.mx"), options("mxfp8"), None),
        (titan(LINEAR, EXPERTS, table=f"{EXPERTS}.fqns = ['experts']"), options(), None),
        (titan(LINEAR, EXPERTS, table=f"{EXPERTS}.fqns = ['0']"), options(), "all experts"),
        (titan(EXPERTS), {"recipe": "rowwise"}, "linears run in FP8 too"),
        (titan(LINEAR, table=f"{LINEAR}.margin = 1"), options(), f"a.toml: {LINEAR}.margin has no"),
        (titan(LINEAR, "other"), options(), "'other' has no equivalent"),
        (TITAN.replace("converters", "# converters"), {"exclude": ["*"]}, "switched off"),
    ],
    ids=range(9),
)
def test_torchtitans_converters(load, content, expected, remark):
    loaded, said = load(content, "a.toml")
    assert loaded == expected
    assert [remark in message for message in said] == [True] * bool(remark)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TITAN.replace("true", "True"), r"a\.toml: malformed TOML: .*line 9"),
        ("a = " + "[" * 5000, r"a\.toml: malformed TOML"),
        (TITAN + "recipe_name = 'rows'", f"a.toml: {LINEAR}.recipe_name must be one of"),
        ("[project]\nname = 'a'", r"a\.toml is not a config of"),
    ],
    ids=range(4),
)
def test_a_bad_toml_file_is_named_with_the_cause(load, content, message):
    with pytest.raises(ValueError, match=message):
        load(content, "a.toml")
