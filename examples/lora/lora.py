"""A small BERT with LoRA adapters, as PEFT builds it."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build(rank: int = 4) -> torch.nn.Module:
    adapters = LoraConfig(r=rank, task_type="SEQ_CLS", target_modules=["query", "value"], lora_dropout=0.1)
    return get_peft_model(AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2), adapters)
