"""TRL's GRPO with a KL penalty, and no word of FP8. Lower-case letters are rewarded."""

from typing import Any

import setup_job
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer


def lower_case(completions: list[str], **_: Any) -> list[float]:
    return [float(sum(map(str.islower, text))) for text in completions]


with setup_job.parse(GRPOConfig, beta=0.04, max_completion_length=16) as (name, config):
    prompts = Dataset.from_dict({"prompt": setup_job.texts()})
    GRPOTrainer(name, lower_case, config, train_dataset=prompts).train()
