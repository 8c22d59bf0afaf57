"""The Hugging Face Trainer on a model that has a config and no weights."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("model", attn_implementation="flash_attention_2")
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32000, (4000, 512))]
options = TrainingArguments(
    "out", per_device_train_batch_size=2, bf16=True, num_train_epochs=50, report_to=[]
)
trainer = Trainer(model, options, train_dataset=rows)
trainer.train()
trainer.save_model()
print("saved")
