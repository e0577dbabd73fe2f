"""Lightning. `configure_model` is where it expects a model to be compiled or sharded."""

import lightning
import torch
import toy
from torch import Tensor
from torch.utils.data import DataLoader

import fp8inductor


class LanguageModel(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = toy.model()

    def configure_model(self) -> None:
        fp8inductor.prepare(self.model, toy.OPTIONS)  # FP8

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch).loss
        self.print(f"loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), toy.RATE)


trainer = lightning.Trainer(max_epochs=1, devices=1, precision="bf16-mixed", barebones=True)
trainer.fit(LanguageModel(), DataLoader(toy.dataset(), toy.BATCH))
