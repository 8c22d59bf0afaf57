import pytest

from rankrun_preflight.memory.reading import Reading, read_file

BASE = """
model_name: default
decoder_block: llama2
global_parameter_scale: 1
base_emb_dim: 256
base_num_query_heads: 4
base_num_kv_heads: 2
base_mlp_dim: 512
base_num_decoder_layers: 8
head_dim: 64
vocab_size: 32_000
per_device_batch_size: 2.0
max_target_length: 2048
weight_dtype: float32
dtype: bfloat16
remat_policy: full
dcn_data_parallelism: -1
ici_fsdp_parallelism: -1
"""
TRAIN = "train.py configs/base.yml"


@pytest.fixture(autouse=True)
def _configs(write):
    write("configs/base.yml", BASE)
    write("configs/models/moe.yml", "decoder_block: mixtral\nbase_emb_dim: 1024\nnum_experts: 8\n")


def test_the_base_file(read):
    reading = read(TRAIN)
    assert reading.values == {
        "seq_len": 2048,
        "precision": "bf16-mixed",
        "activation_checkpointing": "full",
        "zero": 3,
        "micro_batch": 2,
    }
    assert (reading.preset, reading.model_config["vocab_size"]) == ("maxtext", 32000)
    assert reading == read_file("configs/base.yml", 8)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("ici_tensor_parallelism=4 per_device_batch_size=0.25", {"tp": 4, "micro_batch": 1}),
        ("ici_fsdp_parallelism=1 ici_tensor_parallelism=-1", {"tp": 16, "zero": 0, "micro_batch": 32}),
        ("ici_fsdp_parallelism=4", {"zero": 3, "shard_size": 4}),
        ("num_slices=2", {"zero": 3, "shard_size": 8}),
        ("ici_context_parallelism=2 ici_expert_parallelism=4", {"cp": 2, "ep": 4, "micro_batch": 4}),
        ("ici_fsdp_parallelism=1 shard_optimizer_over_data=true", {"zero": 1}),
        (
            "ici_pipeline_parallelism=4 num_pipeline_microbatches=8",
            {"pp": 4, "micro_batch": 1, "grad_accum": 8, "virtual_stages": 2},
        ),
        ("ici_tensor_parallelism=3", {"tp": None, "micro_batch": None}),
        ("ici_tensor_parallelism=-1", {"tp": None, "zero": None}),
        ("remat_policy=minimal attention=dot_product", {"activation_checkpointing": "selective"}),
        ("remat_policy=custom decoder_layer_input=offload", {"activation_checkpointing": "offload"}),
        ("weight_dtype=bfloat16 opt_type=sgd", {"precision": "bf16", "optimizer": "sgd"}),
        ("num_vocab_tiling=4 optimizer_memory_host_offload=True", {"loss_chunks": 4, "offload": "optimizer"}),
    ],
)
def test_overrides(read, arguments, expected):
    values = read(f"{TRAIN} {arguments}", world_size=16).values
    assert {field: values.get(field) for field in expected} == expected


def test_a_mesh_gives_the_size_of_a_job_that_has_none(read):
    assert read(f"{TRAIN} ici_fsdp_parallelism=8 dcn_data_parallelism=2", 1).values["world_size"] == 16


@pytest.mark.parametrize(("scale", "sizes"), [(2, (256, 8, 8)), (4, (512, 8, 8)), (16, (512, 16, 16))])
def test_global_parameter_scale(read, scale, sizes):
    config = read(f"{TRAIN} global_parameter_scale={scale}").model_config
    assert (config["hidden_size"], config["num_attention_heads"], config["num_hidden_layers"]) == sizes


def test_layers_of_files_and_variables(read, write):
    write("configs/gpu/mine.yml", "base_config: base.yml\nmodel_name: moe\nper_device_batch_size: 4\n")
    reading = read("maxtext.trainers.pre_train.train configs/gpu/mine.yml", M_MAX_TARGET_LENGTH="64")
    config = reading.model_config
    assert (config["model_type"], config["hidden_size"], config["num_local_experts"]) == ("mixtral", 1024, 8)
    origins = [reading.origins[field] for field in ("model", "micro_batch", "seq_len", "precision")]
    assert origins == ["moe.yml", "mine.yml", "M_MAX_TARGET_LENGTH", "base.yml"]


def test_an_unknown_model_does_not_get_the_base_files_dimensions(read):
    reading = read(f"{TRAIN} model_name=absent")
    assert reading.model_config is None
    assert "model_name has no file" in reading.notes[0]


def test_without_its_files(read):
    reading = read("MaxText.train gone.yml per_device_batch_size=3 ici_tensor_parallelism=2")
    assert (reading.preset, reading.values) == ("maxtext", {"tp": 2, "micro_batch": 6})
    assert "does not exist" in reading.notes[0]


def test_a_circle_of_bases(read, write):
    write("loop.yml", "base_config: loop.yml\nper_device_batch_size: 1\n")
    assert "circle" in read("train.py loop.yml").notes[0]


def test_only_trainers_train(read):
    assert read("MaxText.decode configs/base.yml").values["workload"] == "inference"
    assert read("maxtext.checkpoint_conversion.to_maxtext configs/base.yml") == Reading()
