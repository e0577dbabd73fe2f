"""The Hugging Face Trainer, with gradient checkpointing. Leave its `torch_compile` off."""

import tempfile

import toy
from transformers import Trainer, TrainingArguments

import fp8inductor

model = fp8inductor.prepare(toy.model(), toy.OPTIONS)  # FP8

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        bf16=True,
        use_cpu=not toy.ON_GPU,
        gradient_checkpointing=True,
        max_steps=toy.STEPS,
        per_device_train_batch_size=toy.BATCH,
        learning_rate=toy.RATE,
        logging_steps=5,
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=toy.dataset()).train()
