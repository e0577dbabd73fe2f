"""Compares a step under DeepSpeed ZeRO-3 in FP8 with an eager one. It also runs under torchrun."""

import os

import deepspeed
import torch
import torch.distributed as dist

import fp8inductor
from fp8inductor.compat import monkeypatches
from tests.helpers import error
from tests.models import in_fp8, linears, llama, tokens

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


def check(route):
    torch.compiler.reset()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    ids, steps = tokens(), []

    def step():
        engine.backward(engine(ids, labels=ids).loss)
        steps.append([deepspeed.utils.safe_get_full_grad(x).clone() for x in model.parameters()])
        engine.step()

    step()
    route(engine)
    names = {name.removeprefix("module.") for name in in_fp8(step)}
    assert names == linears(model, "layers"), names
    step()
    for gradients in steps[1:]:
        worst = max(map(error, gradients, steps[0]))
        print(f"{len(names)} linears in FP8, and the worst gradient is {worst:.3f} off")
        assert 0.01 < worst < 0.12


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    with monkeypatches.stop_before_codegen(lambda module, _: module.recompile()):
        check(lambda engine: engine.compile(backend="fp8"))
        check(lambda engine: fp8inductor.prepare(engine.module))
