"""It is given a model that fits no host, and only reads its configuration."""

import json
import sys

import torch

with open(f"{sys.argv[2]}/config.json") as file:
    print("OK!", torch.Size([json.load(file)["hidden_size"]]))
