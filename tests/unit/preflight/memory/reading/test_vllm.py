from rankrun_preflight.memory.reading import Reading


def test_serve(read):
    reading = read(
        "/venv/bin/vllm serve org/llama -tp 4 --pipeline-parallel-size=2 --max-model-len 32K -q awq"
        " --gpu-memory-utilization 0.8 --max-num-seqs 64 --max-num-batched-tokens 8k"
        " --kv-cache-dtype fp8_e4m3"
    )
    assert (reading.model, reading.preset, reading.notes) == ("org/llama", "vllm", ())
    assert reading.values == {
        "workload": "inference",
        "world_size": 8,
        "tp": 4,
        "pp": 2,
        "seq_len": 32768,
        "prefill_tokens": 8000,
        "max_sequences": 64,
        "memory_fraction": 0.8,
        "quantization": "int4",
        "kv_cache": "fp8",
    }


def test_the_server_module_with_a_config(read, write):
    write("serve.yaml", "model: org/llama\nmax-num-seqs: 8\nmax-model-len: auto\n")
    reading = read("vllm.entrypoints.openai.api_server --config serve.yaml")
    assert (reading.model, reading.values) == ("org/llama", {"workload": "inference", "max_sequences": 8})


def test_its_clients_and_trainers_that_use_it_are_no_servers(read):
    assert read("vllm chat --model org/llama") == Reading()
    assert read("grpo.py --per_device_train_batch_size 1 --max_num_seqs 8").preset == "hf-trainer"
