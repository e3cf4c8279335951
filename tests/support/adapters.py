"""Random LoRA adapters, saved by PEFT."""

import shutil

import peft
import torch

from tests.support.checkpoints import load_oracle


def save_adapter(base, folder, seed=0, merged=None, **options):
    """`merged` is a folder for the base with the adapter merged into it."""
    torch.manual_seed(seed)
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(load_oracle(base), peft.LoraConfig(**settings))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.1)
    model.save_pretrained(folder)
    if merged:
        model.merge_and_unload().save_pretrained(shutil.copytree(base, merged))
    return folder
