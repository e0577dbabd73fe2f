"""TRL's SFT, with no word of FP8: ``fp8inductor run sft.py [--model NAME] [SFTConfig's flags]``."""

import setup_job
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

with setup_job.parse(SFTConfig) as (name, config):
    texts = Dataset.from_dict({"text": setup_job.texts()})
    SFTTrainer(name, config, train_dataset=texts).train()
