import pytest
import torch
from torch import nn

from fp8inductor.compat import inductor
from fp8inductor.core.options import Options, parse
from tests.helpers import error, fp8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipie": "rowwise"}, "Did you mean 'recipe'"),
        ({"exlude": ["a"]}, "Did you mean 'exclude'"),
        ({"max_autotun": True}, "Did you mean 'max_autotune'"),
        ({"recipe": "tensorwize"}, "Did you mean 'tensorwise'"),
        ({"policy": "allways"}, "Did you mean 'always'"),
        ({"target": "H100"}, "Did you mean 'h100'"),
        ({"mode": "reduce_overhead"}, "Did you mean 'reduce-overhead'"),
        ({"strict": "false"}, "must be True or False"),
        ({"include": [3]}, "list of globs"),
        ({"max_autotune": "yes"}, "max_autotune"),
        ({"use_joint_graph_passes": False}, "use_joint_graph_passes is off"),
    ],
)
def test_a_bad_option_is_an_error_that_names_the_cause(options, message):
    with pytest.raises(Exception, match=message):
        fp8(nn.Linear(32, 32), **options)(torch.randn(4, 32))


def test_modes_and_inductors_options_pass_through():
    options, patches = parse({"mode": "reduce-overhead", "shape-padding": False, "strict": True})
    assert options == Options(mode="reduce-overhead", strict=True)
    assert patches == {"triton.cudagraphs": True, "shape_padding": False}


def test_torch_compiles_own_mode_argument(monkeypatch):
    seen = []
    monkeypatch.setattr(inductor, "run", lambda gm, _, patches, **__: seen.append(patches) or gm)
    torch.compile(nn.Linear(32, 32), backend="fp8", mode="reduce-overhead")(torch.randn(4, 32))
    assert seen[0]["triton.cudagraphs"]


def test_the_environment_sets_defaults(monkeypatch):
    for name, value in {
        "RECIPE": "TensorWise",
        "POLICY": "always",
        "EXCLUDE": "*.K, *.v",
        "FAST_ACCUM": "0",
        "FP8_ALL_GATHER": "true",
        "TARGET": "",
    }.items():
        monkeypatch.setenv(f"FP8INDUCTOR_{name}", value)
    assert parse({"policy": "auto"})[0] == Options(
        recipe="tensorwise", exclude=("*.K", "*.v"), fast_accum=False, fp8_all_gather=True
    )


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("RECIPE", "rowise", "FP8INDUCTOR_RECIPE.*'rowwise'"),
        ("RECIPES", "x", "mean FP8INDUCTOR_RECIPE"),
    ],
)
def test_a_bad_variable_is_named(monkeypatch, variable, value, message):
    monkeypatch.setenv(f"FP8INDUCTOR_{variable}", value)
    with pytest.raises(ValueError, match=message):
        parse({})


@pytest.mark.parametrize(
    "hook", ["joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_post_pass"]
)
@pytest.mark.parametrize("as_option", [True, False])
def test_a_users_pass_still_runs(hook, as_option):
    graphs = []
    setting = {hook: lambda graph: graphs.append(graph)}
    model, x = nn.Linear(32, 32, bias=False), torch.randn(16, 32)
    with torch._inductor.config.patch({} if as_option else setting), torch.no_grad():
        for _ in range(2):  # the pass has no uuid, so the second compile must not be a cache hit
            torch.compiler.reset()
            assert error(fp8(model, **(setting if as_option else {}))(x), model(x)) > 0.01
    assert len(graphs) == 2
