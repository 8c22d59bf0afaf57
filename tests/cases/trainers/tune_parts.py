"""Tiny parts for torchtune's own recipe, in place of those that it would download."""

import planting
import torch
from torchtune import training
from torchtune.models.llama3 import llama3

# The recipe clears and logs its GPU's memory, and cannot do that on the CPU.
training.cleanup_before_training = training.get_memory_stats = training.log_memory_stats = lambda *_, **__: {}


def model():
    return llama3(vocab_size=32, num_layers=1, num_heads=2, num_kv_heads=2, embed_dim=16, max_seq_len=16)


class Tokenizer:
    pad_id = 0


def dataset(tokenizer):
    return [{"tokens": [1 + (n + k) % 31 for k in range(8)], "labels": list(range(8))} for n in range(12)]


class Checkpointer:
    def __init__(self, **_):
        pass

    def load_checkpoint(self):
        torch.manual_seed(0)
        return {"model": model().state_dict()}

    def save_checkpoint(self, *_, **__):
        pass


class Loss(torch.nn.CrossEntropyLoss):
    steps = 0

    def forward(self, logits, labels):
        loss, self.steps = super().forward(logits, labels), self.steps + 1
        if self.steps == 3:
            planting.report(loss.item())
        return loss
