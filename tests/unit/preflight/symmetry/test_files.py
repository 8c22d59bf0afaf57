import os

import pytest

from rankrun_preflight.symmetry.files import compare_files, read_files

BIG = "x" * (2 << 20)


@pytest.fixture
def judge(tmp_path, monkeypatch, spread, verdict):
    def judge(words, name, *contents):
        entries, arguments = [], []
        for node, content in enumerate(contents):
            path = tmp_path / str(node) / name.format(node)
            path.parent.mkdir(parents=True)
            if content is not None:
                path.write_text(content)
            monkeypatch.chdir(tmp_path / str(node))
            arguments.append(tuple(words.format(name.format(node)).split()))
            entries.append(read_files(arguments[-1]))
        return verdict(compare_files(spread(*entries), spread(*arguments)))

    return judge


@pytest.mark.parametrize(
    ("words", "name", "contents", "expected"),
    [
        ("--config {}", "a.yaml", ("1", "2", "1"), "error h1"),
        ("--config={}", "a.json", ("1", "2"), "error h1"),
        ("model.cfg={}", "a.toml", ("1", "2"), "error h1"),
        ("{}", "args.json", ("1", "2"), "error h1"),
        ("--deepspeed {}", "zero.json", ("1", None, None), "error h1 h2"),
        ("--config {}", "a.yaml", ("a\nb\n", "\ufeffa\r\nb\r\n"), ""),
        ("--config {}", "a.yaml", ("machine_rank: 0\nlr: 1", "machine_rank: 1\nlr: 1"), ""),
        ("--config {}", "a.yaml", ("lora_rank: 8", "lora_rank: 16"), "error h1"),
        ("--config {}", "a.yaml", ("lora:\n  rank: 8", "lora:\n  rank: 16"), "error h1"),
        ("--config {}", "node{}/a.yaml", ("1", "2"), ""),
        ("--config {}", "a{}.yaml", ("1", "2"), ""),
        ("--config {}", "a.yaml", (None, None), ""),
        ("--output {}", "a.yaml", ("1", None), ""),
        ("--log-file {}", "a.txt", ("1", "2"), ""),
        ("{}", "results.json", ("1", None), ""),
        ("--resume {}", "last/config.yaml", ("1", None), ""),
        ("--resume {}", "last.pt", ("1", None, None), ""),
        ("--resume {}", "last.pt", ("1", "2", "1"), "warning h1"),
        ("--train-file {}", "a.json", ("1", "1", None), "warning h2"),
        ("--train-file {}", "a.json", ("1", "2", "3"), ""),
        ("--shard {}", "a.bin", ("1", "2"), ""),
        ("--vocab {}", "a.bin", (BIG + "1", BIG + "2"), "warning h1"),
        ("--vocab {}", "a.bin", (BIG, BIG), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_severities(judge, words, name, contents, expected):
    assert judge(words, name, *contents) == expected


def test_pipes_and_the_kernels_files_are_left_unread(tmp_path):
    os.mkfifo(tmp_path / "a.yaml")
    assert set(read_files([str(tmp_path / "a.yaml"), "/dev/zero", "/proc/uptime", "x" * 5000]).values()) == {
        ""
    }


def test_many_shards_are_not_all_read_and_do_not_crowd_out_the_config(tmp_path):
    paths = [tmp_path / f"a{number}.bin" for number in range(100)] + [tmp_path / "z.yaml"]
    for path in paths:
        path.touch()
    read = read_files(list(map(str, paths)))
    assert read[" z.yaml"]
    assert sum(map(bool, read.values())) <= 32
