"""The arithmetic: from a model's shape and a job's settings to the bytes on one device.

`peaks` gives the expected peak of each phase. For PyTorch it combines `state` and `activations`, and for JAX
training it uses `xla`. `lower_bound` gives what no framework can go below. `setup` has their shared types.
"""
