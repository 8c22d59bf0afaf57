"""The real launchers and trainers under `rankrun wrap`. tests/gpusim has accelerate with FSDP."""

import pytest

from harness.trainers import assert_same_results_and_true_blame, copy_jobs

TAKEN_OVER, WATCHED = "rankrun: starting 2 ranks", "rankrun: the command has started a job of 2 ranks"
ZERO3 = "--config_file accelerate_zero3.yaml"
GRPO = (
    "trl grpo --nproc_per_node 2 --master_port PORT --model_name_or_path model --dataset_name data "
    "--reward_funcs trl_parts.reward --use_cpu --bf16 false --max_steps 2 --per_device_train_batch_size 2 "
    "--num_generations 2 --max_completion_length 4 --learning_rate 0.1 --report_to none --save_strategy no"
)
COMMANDS = {
    f"accelerate launch {ZERO3} --main_process_port PORT deepspeed_zero.py": TAKEN_OVER,
    "tune run --nproc_per_node 2 full_finetune_distributed --config tune.yaml": TAKEN_OVER,
    GRPO: TAKEN_OVER,
    "deepspeed --hostfile /dev/null --num_accelerators 2 --master_port PORT deepspeed_zero.py": WATCHED,
    "python lightning_ddp.py": WATCHED,
    "python mp_spawn.py": WATCHED,
}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda text: text.removeprefix("python ").split()[0])
def test_the_results_are_as_alone_and_a_mismatch_gets_its_true_rank_and_line(trainers, command):
    copy_jobs(trainers)
    if command == GRPO:
        trainers.run("trl_parts.py", command=[trainers.python])
    assert COMMANDS[command] in assert_same_results_and_true_blame(trainers, command).err
