"""A plain Hugging Face Trainer script, which needs no change to run under rankrun.

rankrun --nproc-per-node 2 examples/finetune.py
"""

import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
sentences = [tokenizer(f"{n} plus one makes {n + 1}.")["input_ids"] for n in range(16)]
with tempfile.TemporaryDirectory() as directory:
    settings = TrainingArguments(
        directory,
        max_steps=3,
        per_device_train_batch_size=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        ddp_backend="gloo",
    )
    examples = [{"input_ids": tokens, "labels": tokens} for tokens in sentences]
    trainer = Trainer(AutoModelForCausalLM.from_pretrained(MODEL), settings, train_dataset=examples)
    trainer.train()
if trainer.is_world_process_zero():
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"{settings.world_size} ranks, losses {losses}")
