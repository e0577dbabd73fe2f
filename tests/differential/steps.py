"""The steps that programs are made of. Each writes a few lines with a `programs.Writer`.

A new pass needs a step that it matches.
"""

STEPS = {}
_PURE = []
"""Those that may stand inside a checkpoint or a nested region."""

_STATIC_BF16 = {"dtype": "bfloat16", "autocast": False, "dynamic": False, "trains": True}
FAVOURABLE = {
    "mlp": _STATIC_BF16 | {"recipe": "tensorwise", "has_target": True, "fast_accum": True},
    "adapters": _STATIC_BF16 | {"recipe": "rowwise", "width": 64},
    "gate": _STATIC_BF16 | {"recipe": "rowwise"},
    "fused_gate": _STATIC_BF16 | {"recipe": "rowwise", "fp8_activations": True},
    "nested_region": _STATIC_BF16 | {"recipe": "rowwise", "width": 64},
    "head": {"fused_loss": True},
    "routed_experts": _STATIC_BF16,
    "biased_interleaved_experts": _STATIC_BF16,
    "expert_parallel": _STATIC_BF16 | {"recipe": "rowwise", "fp8_all_gather": True},
    "tensor_parallel": _STATIC_BF16 | {"tokens": (2, 24), "async_tp": True, "fp8_all_gather": True},
}
"""Settings that a step's passes need, and that would seldom come together by chance."""

_WIDTHS = (64, 64, 64, 32, 48, 96, 128, 40, 17)
_ACTIVATIONS = (
    *("F.silu({})", "F.gelu({})", "F.gelu({}, approximate='tanh')", "{}.relu()", "{}.tanh()"),
    *("{}.sigmoid()", "{}.sin()", "({} * 0.5 + 1)", "F.leaky_relu({})", "{}.clamp(-1, 1)"),
    *("F.softplus({})", "(1 - {})", "{}.relu().square()"),
)


def step(function):
    STEPS[function.__name__] = function
    return function


def pure(function):
    _PURE.append(function)
    return step(function)


def _activation(w, x):
    return w.choose(*_ACTIVATIONS).format(x)


def _layer(w, inputs, outputs, bias=None):
    """An nn.Linear, which may be frozen, excluded, or one that is used elsewhere too."""
    earlier = [name for name, *sizes in w.linears if sizes == [inputs, outputs]]
    if earlier and w.chance(0.25):
        return w.choose(*earlier)
    text = f"nn.Linear({inputs}, {outputs}, bias={w.chance(0.5) if bias is None else bias})"
    if w.chance(0.1):
        text += ".requires_grad_(False)"
    name = w.member("excluded" if w.chance(0.05) else "linear", text)
    w.linears.append((name, inputs, outputs))
    return name


def _project(w, x, width=None, bias=None):
    width = width or w.choose(*_WIDTHS)
    return w.let(f"{_layer(w, x.width, width, bias)}({x})", width)


def _parameter(w, *shape):
    scale = f" / {shape[-1]} ** 0.5" if len(shape) > 1 else ""
    return w.member("weight", f"nn.Parameter(torch.randn{shape}{scale})")


@pure
def linear(w):
    if w.settings.recipe == "blockwise" and w.chance(0.6):  # a view of a product with padded rows
        w.result(_project(w, w.read(), 128, bias=False), 128)
    else:
        w.result(y := _project(w, w.read()), y.width)


@pure
def matmul(w):
    x, n = w.read(), w.choose(*_WIDTHS)
    weight, rows = _parameter(w, n, x.width), f"{x}.flatten(0, -2)"
    back = f".unflatten(0, {x}.shape[:-1])"
    forms = [
        f"{x} @ {weight}.t()",
        f"({weight} @ {x}.mT).mT",
        f"torch.einsum('...k,nk->...n', {x}, {weight})",
        f"torch.tensordot({x}, {weight}, ([-1], [1]))",
        f"F.linear({x}, F.normalize({weight}))",
        f"F.linear({x}, {weight}.sin() * 2)",
        f"F.linear({x}.transpose(0, -2), {weight}).transpose(0, -2)",
        f"torch.addmm({weight}[:, 0], {rows}, {weight}.t(), alpha=0.5, beta=2){back}",
    ]
    if len(w.settings.tokens) == 2:
        forms += [f"torch.bmm({x}, {weight}.t().expand({x}.shape[0], -1, -1))"] * 3
    w.result(w.choose(*forms), n)


@pure
def stacked_weights(w):
    x = _project(w, w.read(), 64)
    heads = f"{x}.flatten(0, -2).unflatten(1, (2, 32)).transpose(0, 1)"
    product = f"torch.bmm({heads}, {_parameter(w, 2, 32, 48)})"
    w.result(f"{product}.transpose(0, 1).reshape(*{x}.shape[:-1], 96)", 96)


@pure
def tied_weights(w):
    x, n = w.read(), w.choose(*_WIDTHS)
    layer = _layer(w, x.width, n)
    w.result(f"F.linear({_activation(w, f'{layer}({x})')}, {layer}.weight.t())", x.width)


@pure
def mlp(w):
    x = w.read()
    hidden = w.let(_activation(w, h := _project(w, x, w.choose(256, 256, 256, 72, 520))), h.width)
    w.result(f"{x} + {_project(w, hidden, x.width)}", x.width)


@pure
def gate(w):
    x, n, bias = w.read(), w.choose(64, 128, 96, 40), w.chance(0.3)
    _gated(w, _project(w, x, n, bias), _project(w, x, n, bias), n)


@pure
def fused_gate(w):
    n = w.choose(40, 64, 128, 128)
    halves = w.let(f"{_project(w, w.read(), 2 * n, bias=w.chance(0.2))}.chunk(2, -1)", None)
    _gated(w, f"{halves}[0]", f"{halves}[1]", n)


def _gated(w, left, right, n):
    hidden = w.let(
        f"{w.choose('F.silu', 'F.silu', 'F.gelu', 'torch.sigmoid')}({left}) * {right}", n
    )
    w.result(y := _project(w, hidden), y.width)


@pure
def siblings(w):
    x, bias = w.read(), w.chance(0.5)
    parts = [_project(w, x, w.choose(64, 32), bias) for _ in range(w.choose(2, 3, 3, 5))]
    if w.chance(0.5):
        w.result(f"torch.cat([{', '.join(map(str, parts))}], -1)", sum(x.width for x in parts))
    else:
        for part in parts:
            w.result(part, part.width)


@pure
def adapters(w):
    """LoRA on siblings, of which one may have none."""
    x, rank, factor = w.read(), w.choose(4, 4, 3), w.choose("", " * 2", " * 0.3")
    parts = []
    for _ in range(w.choose(1, 2, 2, 3)):
        y = _project(w, x, 64, bias=w.chance(0.1))
        if w.chance(0.9):
            down = w.member("excluded", f"nn.Linear({x.width}, {rank}, bias=False)")
            up = w.member("excluded", f"nn.Linear({rank}, 64, bias=False)")
            y = w.let(f"{y} + {up}({down}({x})){factor}", 64)
        parts.append(y)
    _gated(w, parts[0], " * ".join(map(str, parts[1:])) or "2", 64)


@pure
def sum_of_linears(w):
    n = w.choose(*_WIDTHS)
    terms = [str(_project(w, w.read(), n, w.chance(0.8))) for _ in range(w.choose(2, 2, 3))]
    if w.chance(0.3):
        terms.append(_parameter(w, n))
    w.result(w.choose(" + ", " + ", " - 0.5 * ").join(terms), n)  # equal terms must not cancel


@step
def unequal_siblings(w):
    """One's weight, or its gradient, is many orders of magnitude from the other's."""
    if w.settings.dtype == "float16":  # it has no such range
        return siblings(w)
    x, factor = w.read(), w.choose(1e-8, 1e8)
    weight, other = _parameter(w, 64, x.width), _parameter(w, 64, x.width)
    if w.chance(0.5):
        w.members.append(f"{weight}.data *= {factor}")
        w.result(f"F.linear({x}, {weight}) / {factor} + F.linear({x}, {other})", 64)
    else:
        w.result(f"F.linear({x}, {weight}) * 1e-10 + F.linear({x}, {other})", 64)


@pure
def norm(w):
    x = w.read()
    kind = w.choose("nn.LayerNorm", "nn.RMSNorm", "by hand", "others")
    if kind == "by hand":
        scaled = f"{x}.float() * ({x}.float().pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()"
        text = f"({scaled}).type_as({x}) * {_parameter(w, x.width)}"
    elif kind == "others":
        text = w.choose(
            f"F.normalize({x}, dim=-1)", f"{x}.softmax(-1)", f"{x} - {x}.mean(-1, True)"
        )
    else:
        text = f"{w.member('norm', f'{kind}({x.width}, eps=1e-5)')}({x})"
    normed = w.let(text, x.width)
    if w.chance(0.3):
        w.result(normed, x.width)
    w.result(y := _project(w, normed), y.width)


@pure
def pointwise(w):
    x = w.read()
    other = w.read(x.width)
    forms = (
        *(f"{x} + {other}", f"{x} * {other}.sigmoid()", f"torch.sub({x}, {other}.sin(), alpha=2)"),
        *(f"{x} + {other}.cos().sum(-2, keepdim=True) / 32", f"{x} + {other} / {x}.shape[-2]"),
        f"torch.where(torch.arange({x.width}, device={x}.device) % 3 > 0, {x}, {other})",
    )
    w.result(_activation(w, f"({w.choose(*forms)})"), x.width)


@pure
def view(w):
    x = w.read()
    half = x.width // 2
    text, width = w.choose(
        (f"{x}[..., :{half}]", half),
        (f"{x}[..., {half}:]", x.width - half),
        (f"{x}[..., 1::2]", half),
        (f"{x}.mT.contiguous().mT", x.width),
        (f"{x}.flip(-2)", x.width),
        (f"{x}.roll(1, -2)", x.width),
        (f"{x}[..., :1, :].expand_as({x})", x.width),
        (f"{x}[..., :{2 * half}].unflatten(-1, (2, {half})).mT.flatten(-2)", 2 * half),
        (f"{x}.unsqueeze(-1).expand(*{x}.shape, 2).flatten(-2)", 2 * x.width),
        (f"F.pad({x}, (0, 8))", x.width + 8),
    )
    w.result(y := _project(w, w.let(text, width)), y.width)


@pure
def attention(w):
    x = w.read()
    q, k, v = (_project(w, x, 64, bias=False) for _ in range(3))
    if w.chance(0.5):
        text = f"({q} @ {k}.mT / 8).softmax(-1) @ {v}"
    else:
        heads = (f"{y}.view(-1, {y}.shape[-2], 2, 32).transpose(1, 2)" for y in (q, k, v))
        text = f"F.scaled_dot_product_attention({', '.join(heads)}, is_causal=True)"
        text += f".transpose(1, 2).reshape({q}.shape)"
    w.result(y := _project(w, w.let(text, 64)), y.width)


@pure
def edit_in_place(w):
    h = _project(w, w.read(), 128)
    part = w.let(w.choose(f"{h}[..., :64]", f"{h}[..., 64:]", f"{h}[..., ::2]"), 64)
    edits = (f"{h}.mul_(2)", f"{part}.add_(1)", f"{h}[..., 40:70] = 0", f"{h}.relu_()")
    w.line(w.choose(*edits, f"{h}[..., 0, :] *= -1"))
    w.result(y := _project(w, part), y.width)
    if w.chance(0.4):
        w.result(h, 128)


@step
def memory_bank(w):
    """A buffer is a GEMM's weight, or a linear's input, and is then overwritten."""
    x = w.read()
    bank = w.buffer(f"torch.randn(48, {x.width})")
    rows = w.choose(bank, bank, f"{bank}.as_strided((48, {x.width}), (1, 48))")
    read = w.choose(f"F.normalize({rows})", f"({rows} * 0.1)", f"({rows}.tanh() / 8)")
    if w.chance(0.6):
        w.result(f"F.linear({x}, {read})", 48)
    else:
        memory = w.let(f"{_layer(w, x.width, x.width)}({read})", x.width)
        w.result(f"{x} @ {memory}.t()", 48)
    news = f"{x}.detach().flatten(0, -2)[:1].to({bank}.dtype)"
    edits = (f".lerp_({news}, 0.5)", ".mul_(-1)", f"[:24] = {news}", f".data = -{bank}")
    w.line(bank + w.choose(*edits))


@step
def batch_norm(w):
    x = _project(w, w.read(), bias=False)
    if w.settings.tokens == (1,):
        return w.result(x, x.width)
    layer = w.member("norm", f"nn.BatchNorm1d({x.width})")
    w.result(f"{layer}({x}.flatten(0, -2)).view({x}.shape)", x.width)


@step
def edit_across_a_break(w):
    """The second graph overwrites its input."""
    h = w.let(f"{(x := w.read())} * 2", x.width)
    w.line("torch._dynamo.graph_break()")
    y = _project(w, w.let(f"{h} + 1", h.width), h.width)
    w.line(f"{h}.add_({y})")
    w.result(h, h.width)


@step
def dropout(w):
    dropped = w.let(f"F.dropout({(x := w.read())}.contiguous(), 0.3)", x.width)
    w.result(y := _project(w, dropped), y.width)


@step
def gradient_hook(w):
    h = w.let(f"{(x := w.read())} + {_parameter(w, x.width)}", x.width)
    if w.settings.trains:
        change = w.choose("* 2", f"+ {h}.shape[-2] / 1000", ".flip(-1)")
        w.line(f"{h}.register_hook(lambda grad: grad {change})")
    w.result(y := _project(w, h), y.width)


@step
def without_gradient(w):
    x = w.read()
    w.line("with torch.no_grad():")
    w.depth += 1
    teacher = _project(w, x, 64)
    w.depth -= 1
    w.result(f"{_project(w, x, 64)} * {teacher}.sigmoid()", 64)


@step
def head(w):
    """It may be tied to an embedding, soft-capped, or beside a linear that reads the same input."""
    x, n = w.read(), w.choose(96, 97, 256)
    layer = w.member("linear", f"nn.Linear({x.width}, {n}, bias={w.chance(0.3)})")
    count = f"torch.arange({x}[..., 0].numel(), device={x}.device)"
    labels = w.let(f"({count} * 7 % {n}).masked_fill({count} % 5 == 1, -100)", None)
    if w.chance(0.3):
        x = w.let(f"{x} + F.embedding({labels}.relu(), {layer}.weight).view({x}.shape)", x.width)
    logits = w.let(w.choose("{}", "{}", "({} / 3).tanh() * 3").format(f"{layer}({x})"), n)
    flat = w.let(f"{logits}.float().flatten(0, -2)", n)
    settings = w.choose(
        *("", "", ", reduction='sum'", ", reduction='none'", ", label_smoothing=0.1"),
        f", torch.linspace(0.5, 2, {n}, device={x}.device), label_smoothing=0.2",
    )
    w.outputs.append((f"F.cross_entropy({flat}, {labels}{settings})", True))
    if w.chance(0.2):
        w.outputs.append((f"{flat}.logsumexp(-1).square()", True))
    if w.chance(0.3):
        w.outputs.append((str(logits), w.chance(0.5)))
    w.result(y := _project(w, x), y.width)


@step
def more_outputs(w):
    x = w.read()
    y = w.result(_project(w, x, 64), 64)
    twin = w.lines[-1].partition(" = ")[2]
    aliases = [
        str(y),
        f"{y}[..., :8]",
        f"{y}.mT",
        f"{y}.detach()",
        f"{y}.sum(-2)",
        f"{y} * 1",
        twin,
    ]
    w.outputs += [(text, w.chance(0.6)) for text in w.random.sample(aliases, 2)]
    w.outputs.append((str(y), True))


_SAVED = "[torch.ops.aten.mm.default, torch.ops.aten.addmm.default]"
_SELECTIVE = f", context_fn=functools.partial(create_selective_checkpoint_contexts, {_SAVED})"


def _call(w, x, call, decorator=None, times=1):
    start = len(w.lines)
    with w.function(x, decorator) as (name, widths):
        for _ in range(w.choose(1, 1, 2)):
            w.choose(*_PURE)(w)
    if any(".mul_(" in line for line in w.lines[start:]):  # eager refuses to cache what is mutated
        call = call.replace(_SELECTIVE, "")
    for time in range(times):
        results = w.let(call.format(name, f"{x}.cos()" if time else x), None)
        for at, width in enumerate(widths):
            w.result(f"{results}[{at}]", width)


@step
def checkpointing(w):
    call = f"checkpoint({{}}, {{}}, use_reentrant=False{w.choose('', '', _SELECTIVE)})"
    _call(w, w.read(), call, times=w.choose(1, 1, 2))


@step
def nested_region(w):
    """Called twice, so that the outer graph adds up its gradients."""
    x = w.read()
    layers = [w.member("linear", f"nn.Linear({x.width}, 32, bias=False)") for _ in range(2)]
    name = w.name("region")
    region = f"lambda self, t: {layers[0]}(t) * {layers[1]}(t)"
    w.members.append(f"Model.{name} = torch.compiler.nested_compile_region({region})")
    w.result(f"self.{name}({x} + 1) + self.{name}({x} * 2)", 32)


@step
def experts(w):
    x, n = _project(w, w.read(), 64), w.choose(64, 32, 48)
    rows = w.let(f"{x}.flatten(0, -2).bfloat16()", 64)
    shares = sorted(w.choose(0, 1, 2, 3, 5, 8) for _ in range(2))
    sizes = w.buffer(f"torch.tensor({[*shares, 8]})")
    ends = w.let(f"({sizes} * {rows}.shape[0] // 8).int()", None)

    def product(x, k, n):
        weight = f"{_parameter(w, 3, n, k)}.mT" if w.chance(0.6) else _parameter(w, 3, k, n)
        return w.let(f"torch._grouped_mm({x}, {weight}.bfloat16(), offs={ends})", n)

    y = product(rows, 64, n)
    if w.chance(0.5):
        y = product(_activation(w, y) + ".bfloat16()", n, 32)
    w.result(f"{y}.type_as({x}).unflatten(0, {x}.shape[:-1])", y.width)


@pure
def biased_interleaved_experts(w):
    routed_experts(w, is_oss=True)


@pure
def routed_experts(w, is_oss=False):
    """Tokens choose by their position, so rounding changes no choice. Expert 3 is elsewhere."""
    x, top, masks = _project(w, w.read(), 64), w.choose(1, 2, 2, 2, 3, 4), w.chance(0.7)
    rows = w.let(f"{x}.flatten(0, -2).bfloat16()", 64)
    count = w.let(f"torch.arange({top} * {rows}.shape[0], device=x.device)", None)
    ids = w.let(f"({count} * 7 % 11 % {3 + masks}).sort(stable=True)", None)
    ends = w.let(f"({ids}[0][:, None] <= torch.arange(3, device=x.device)).sum(0).int()", None)
    order, scores = f"{ids}[1]", w.let(f"{rows}[:, :{top}].sin()", top)
    when = w.choose("before", "after", "unsorted", "bmm", "bmm")

    def masked(y, width):
        return w.let(f"{y}.masked_fill({ids}[0][:, None] > 2, 0)" if masks else y, width)

    def weighted(y, now):
        return f"({y} * {scores}.flatten()[{order}, None])" if when == now else y

    def product(y, n):
        weight = f"{_parameter(w, 3, n, y.width)}.mT.bfloat16()"
        bias = f" + {_parameter(w, 3, n)}.bfloat16()[{ids}[0].clamp(max=2)]" if is_oss else ""
        return masked(f"(torch._grouped_mm({y}, {weight}, offs={ends}){bias})", n)

    tokens = masked(weighted(f"{rows}[{order} // {top}]", "before"), 64)
    both = product(tokens, 96)
    halves = w.let(f"{both}[:, ::2], {both}[:, 1::2]" if is_oss else f"{both}.chunk(2, -1)", None)
    hidden = w.let(f"(F.silu({halves}[0]) * {halves}[1]).bfloat16()", 48)
    y = w.let(weighted(product(hidden, 32), "after"), 32)
    unsorted = w.choose(
        f"{y}[{order}.argsort()]",
        f"{y}[torch.empty_like({order}).index_put_(({order},), {count})]",
        f"torch.empty_like({y}).index_copy_(0, {order}, {y})",
    )
    factor = f" * {scores}[..., None]" if when == "unsorted" else ""
    total = f"({unsorted}.view(-1, {top}, 32){factor}).sum(1)"
    if when == "bmm":
        total = f"({scores}[:, None] @ {unsorted}.view(-1, {top}, 32)).squeeze(1)"
    w.result(f"{total}.type_as({x}).unflatten(0, {x}.shape[:-1])", 32)


@step
def expert_parallel(w):
    """The first of two ranks, which holds all the experts and learns at run time what it gets."""
    w.exchanges = True
    x, n = _project(w, w.read(), 64), w.choose(64, 48, 40)
    rows = w.let(f"{x}.flatten(0, -2).bfloat16()", 64)
    quarters = w.buffer("torch.tensor([1, 4])")
    ends = w.let(f"({quarters} * {rows}.shape[0] // 4).int()", None)
    sent, received = f"[{rows}.shape[0], 0]", f"[{w.let(f'{ends}[1].item()', None)}, 0]"

    def exchange(x, *splits):
        call = f"all_to_all_single_autograd({x}, {', '.join(splits)}, dist.group.WORLD)"
        return w.let(call, x.width)

    tokens = exchange(rows, received, sent)
    order = w.let(f"torch.arange({tokens}.shape[0], device=x.device).flip(0)", None)
    index = f"[{order}]" if w.chance(0.6) else ""
    weight = f"{_parameter(w, 2, n, 64)}.mT.bfloat16()"
    y = w.let(f"torch._grouped_mm({tokens}{index}, {weight}, offs={ends}){index}", n)
    w.result(f"({exchange(y, sent, received)} * 1).type_as({x}).unflatten(0, {x}.shape[:-1])", n)


@step
def tensor_parallel(w):
    """An MLP with sequence parallelism, as one of two ranks that hold the same data."""
    if w.settings.dynamic or w.settings.tokens == (1,):
        return gate(w)
    x, bias, layout = w.read(), w.chance(0.3), f"Shard({len(w.settings.tokens) - 1})"
    ups = [w.member("up", f"nn.Linear({x.width}, 128, bias={bias})") for _ in range(w.choose(1, 2))]
    down = w.member("down", f"nn.Linear(128, 64, bias={bias})")
    w.plan += [f'"{up[5:]}": ColwiseParallel(input_layouts={layout})' for up in ups]
    w.plan.append(f'"{down[5:]}": RowwiseParallel(output_layouts={layout})')
    x = w.let(f"{x}.contiguous()", x.width)
    hidden = " * ".join([f"F.silu({ups[0]}({x}))", *(f"{up}({x})" for up in ups[1:])])
    w.result(f"{down}({hidden}) * 1", 64)
