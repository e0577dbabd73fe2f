"""TRL's supervised fine-tuning. Leave its `torch_compile` off."""

import tempfile

import toy
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import fp8inductor

model = fp8inductor.prepare(toy.model(), toy.OPTIONS)  # FP8
texts = Dataset.from_dict({"text": [passage[1:].decode() for passage in toy.passages()]})

with tempfile.TemporaryDirectory() as folder:
    config = SFTConfig(
        folder,
        bf16=True,
        use_cpu=not toy.ON_GPU,
        max_steps=toy.STEPS,
        per_device_train_batch_size=toy.BATCH,
        learning_rate=toy.RATE,
        logging_steps=5,
        report_to="none",
    )
    SFTTrainer(model, config, train_dataset=texts, processing_class=toy.tokenizer()).train()
