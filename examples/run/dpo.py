"""TRL's DPO, with no word of FP8. The trainer loads the reference by itself."""

import setup_job
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

with setup_job.parse(DPOConfig) as (name, config):
    pairs = [
        {"prompt": x[:16], "chosen": x[16:], "rejected": x[16:].upper()} for x in setup_job.texts()
    ]
    DPOTrainer(name, args=config, train_dataset=Dataset.from_list(pairs)).train()
