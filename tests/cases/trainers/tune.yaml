output_dir: out
model: {_component_: tune_parts.model}
tokenizer: {_component_: tune_parts.Tokenizer}
dataset: {_component_: tune_parts.dataset}
checkpointer: {_component_: tune_parts.Checkpointer}
loss: {_component_: tune_parts.Loss}
optimizer: {_component_: torch.optim.AdamW, lr: 0.01}
metric_logger: {_component_: torchtune.training.metric_logging.StdoutLogger}
seed: 0
shuffle: true
resume_from_checkpoint: false
batch_size: 2
epochs: 1
max_steps_per_epoch: null
gradient_accumulation_steps: 1
device: cpu
dtype: fp32
