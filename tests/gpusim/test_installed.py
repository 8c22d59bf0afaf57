"""Trainers that we did not write, from an installed wheel, with every check and the watch on."""

import json

import pytest

from harness.installing import install_wheel
from harness.stacks import GPUSIM
from harness.trainers import assert_same_results_and_true_blame, copy_jobs, results

TRAINER = """
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
    arguments = transformers.TrainingArguments(
        "out", max_steps=4, per_device_train_batch_size=2, logging_steps=1, save_strategy="no", report_to=[]
    )
    callbacks = []
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()
    print("trained", trainer.state.global_step, model.device.type, torch.distributed.get_backend())
"""
DIVERGING = """
    class Diverge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if rank == 1 and state.global_step == 2:
                torch.distributed.all_reduce(torch.ones(3, device="cuda"))
    callbacks = [Diverge()]
"""
CONFIG = """
    import transformers
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).save_pretrained("model")
"""


@pytest.fixture
def installed(gpu):
    return install_wheel(gpu)


def assert_all_checks_were_made(job):
    checks = job.report["checks"]
    assert set(checks.values()) <= {"pass", "warn"}, job
    assert job.report["check_notes"]["reachability"] == "nccl"
    assert {finding["code"] for finding in job.report["findings"]} <= {"cpus-few", "devices-idle"}, job


def test_the_hugging_face_trainer(gpu, installed):
    gpu.environ["USE_HUB_KERNELS"] = "NO"  # they would be downloaded
    gpu.script(CONFIG, "make.py")
    gpu.run("make.py", command=(gpu.python,))
    gpu.script(TRAINER)
    words = "--nproc-per-node 2 --model model --micro-batch 2 --seq-len 8 job.py model"
    job = gpu.run(words, command=installed)
    assert job.out.count("trained 4 cuda nccl") == 2
    assert_all_checks_were_made(job)
    gpu.script(TRAINER.replace("    callbacks = []\n", DIVERGING))
    job = gpu.run(f"--skip scan {words}", command=installed, exits=70)
    assert (job.cause["code"], job.cause["ranks"]) == ("collective-mismatch", [1])


def test_fsdp2(gpu, installed):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    gpu.write("config.json", json.dumps({"model_type": "llama", "vocab_size": 64, **sizes}))
    memory = "--model config.json --zero 3 --micro-batch 4 --seq-len 8"
    words = f"--nproc-per-node 3 {memory} {GPUSIM}/cases/healthy/fsdp2.py"
    assert_all_checks_were_made(gpu.run(words, command=installed))


def test_accelerate_with_an_fsdp_config_under_wrap(gpu):
    copy_jobs(gpu)
    accelerate = f"{gpu.python} -m accelerate.commands.accelerate_cli"
    command = (
        f"{accelerate} launch --config_file accelerate_fsdp.yaml --main_process_port PORT accelerate_job.py"
    )
    job = assert_same_results_and_true_blame(gpu, command)
    assert results(job)[1][2] == [[4, 8], [4], [0, 8], [0]]
    assert job.report["check_notes"]["reachability"] == "nccl"
