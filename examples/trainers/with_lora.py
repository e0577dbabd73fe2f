"""PEFT LoRA. The frozen base weights run in FP8, and the adapters in high precision."""

import torch
import toy
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import fp8inductor

device = "cuda" if toy.ON_GPU else "cpu"
model = get_peft_model(toy.model().to(device), LoraConfig(r=8, target_modules="all-linear"))
# Prepare last, once the adapters are in. The default policy leaves them alone by itself.
fp8inductor.prepare(model, {**toy.OPTIONS, "exclude": ["*.lora_*"]})  # FP8

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 4 * toy.RATE)
for batch in DataLoader(toy.dataset(), toy.BATCH):
    with torch.autocast(device, torch.bfloat16):
        loss = model(**{name: x.to(device) for name, x in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
