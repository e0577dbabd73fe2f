"""An accelerate loop that compiles with `dynamo_backend`, under the FP8 settings of a config."""

from pathlib import Path

import torch
import toy
from accelerate import Accelerator
from torch.utils.data import DataLoader

import fp8inductor

options = fp8inductor.load_options(Path(__file__).with_name("accelerate.yaml"))  # FP8

with fp8inductor.enable(options | toy.OPTIONS):  # FP8
    # Under mixed_precision="fp8", accelerate would convert the model with torchao first.
    accelerator = Accelerator(mixed_precision="bf16", dynamo_backend="inductor")
    model = toy.model()
    optimizer = torch.optim.AdamW(model.parameters(), toy.RATE)
    loader: DataLoader = DataLoader(toy.dataset(), toy.BATCH)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"loss {loss.item():.3f}")
