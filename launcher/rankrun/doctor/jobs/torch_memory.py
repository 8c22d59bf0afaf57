"""Trains the Llama of config.json for two steps, and prints the peak memory of its tensors in bytes.

The layers are written as transformers writes them, since that is what the estimate describes.
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

config = json.loads(Path("config.json").read_text())
device = torch.device("cuda" if sys.argv[1] == "nccl" else "cpu")
batch, length = int(sys.argv[2]), int(sys.argv[3])
hidden, width, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]


def linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def normalize(x: Tensor, weight: Tensor) -> Tensor:
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.o = (linear(hidden, hidden) for _ in range(4))
        self.gate, self.up, self.down = linear(hidden, width), linear(hidden, width), linear(width, hidden)
        self.attention_norm, self.mlp_norm = (nn.Parameter(torch.ones(hidden)) for _ in range(2))

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        h = normalize(x, self.attention_norm)
        q, k, v = (
            each(h).view(batch, length, heads, -1).transpose(1, 2) for each in (self.q, self.k, self.v)
        )
        h = nn.functional.scaled_dot_product_attention(
            rotate(q, angles), rotate(k, angles), v, is_causal=True
        )
        x = x + self.o(h.transpose(1, 2).reshape(x.shape))
        h = normalize(x, self.mlp_norm)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config["vocab_size"], hidden)
        self.layers = nn.ModuleList(Layer() for _ in range(config["num_hidden_layers"]))
        self.norm, self.head = nn.Parameter(torch.ones(hidden)), linear(hidden, config["vocab_size"])

    def forward(self, tokens: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), torch.ones(length, hidden // heads, device=device)
        for layer in self.layers:
            x = layer(x, angles)
        return nn.functional.cross_entropy(self.head(normalize(x, self.norm)).flatten(0, 1), tokens.flatten())


def train() -> None:
    """Runs two steps, because the optimizer's state exists only from the second step on."""
    model = Llama().to(device)
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    tokens = torch.randint(config["vocab_size"], (batch, length)).to(device)
    for _ in range(2):
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_on_gpu() -> int:
    train()
    # What is left is cuBLAS's workspace, which the estimate counts with the runtime and not with the tensors.
    return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())


def peak_on_cpu() -> int:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        train()
    run.export_chrome_trace("trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    return int(max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"))


print(json.dumps({"peak": peak_on_gpu() if device.type == "cuda" else peak_on_cpu()}))
