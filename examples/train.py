"""Trains a small next-token model with DDP on CPU. Run it with `make demo`."""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from rankrun import flags

CONFIG = json.loads(Path(__file__).with_name("config.json").read_text())


class TinyGpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        width = CONFIG["n_embd"]
        self.tokens = nn.Embedding(CONFIG["vocab_size"], width)
        self.positions = nn.Embedding(CONFIG["n_positions"], width)
        layer = nn.TransformerEncoderLayer(width, CONFIG["n_head"], 4 * width, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, CONFIG["n_layer"])
        self.head = nn.Linear(width, CONFIG["vocab_size"], bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.layers(hidden, mask, is_causal=True))


def step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """Teaches the model to count, and returns the mean loss of all ranks."""
    counting = (torch.randint(CONFIG["vocab_size"], (8, 1)) + torch.arange(17)) % CONFIG["vocab_size"]
    loss = nn.functional.cross_entropy(model(counting[:, :-1]).transpose(1, 2), counting[:, 1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    dist.all_reduce(total := loss.detach())
    return total.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(TinyGpt())
    optimizer = torch.optim.Adam(model.parameters(), lr=flags.get("lr", 0.003))
    for number in range(1, steps + 1):
        loss = step(model, optimizer)
        if dist.get_rank() == 0 and number % 10 == 0:
            print(f"step {number}: loss {loss:.3f}")

    # Every rank takes this step, because it runs collectives. Only the gated ranks profile it.
    with flags.gated("profile", torch.profiler.profile) as profiler:
        step(model, optimizer)
    if profiler:
        print(f"rank {dist.get_rank()} profiled {len(profiler.events())} events")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
