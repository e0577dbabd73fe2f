"""TRL's DPO. The trainer's reference gets the policy's numerics, so the first loss is log 2."""

import copy
import tempfile

import toy
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import fp8inductor

policy = fp8inductor.prepare(toy.model(), toy.OPTIONS)  # FP8
reference = copy.deepcopy(policy).requires_grad_(False)

texts = [passage[1:].decode() for passage in toy.passages()]
pairs = [{"prompt": x[:16], "chosen": x[16:], "rejected": x[16:].upper()} for x in texts]

with tempfile.TemporaryDirectory() as folder:
    config = DPOConfig(
        folder,
        bf16=True,
        use_cpu=not toy.ON_GPU,
        max_steps=toy.STEPS,
        per_device_train_batch_size=toy.BATCH // 2,
        learning_rate=toy.RATE / 10,
        logging_first_step=True,
        logging_steps=5,
        report_to="none",
    )
    data, tokenizer = Dataset.from_list(pairs), toy.tokenizer()
    DPOTrainer(policy, reference, config, train_dataset=data, processing_class=tokenizer).train()
