import pytest

from rankrun_preflight.redaction import Redactor, looks_secret


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "--password", "db.pass", "MY_TOKEN_2"]
)
def test_secret_names(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name",
    ["TOKENIZERS_PARALLELISM", "--max-tokens", "--tokenizer", "--pad_token", "--text_key", "MONKEY", "PATH"],
)
def test_names_that_only_resemble_them(name):
    assert not looks_secret(name)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--token", "swordfish"],
        ["--hub_token=swordfish"],
        ["Authorization: Bearer swordfish"],
        ["https://me:swordfish@example.org/x"],
    ],
)
def test_arguments_lose_their_secret_but_can_still_be_compared(arguments):
    shown = Redactor({}, arguments).arguments
    assert "swordfish" not in " ".join(shown)
    assert shown != Redactor({}, [word.replace("sword", "gold") for word in arguments]).arguments


def test_a_short_value_does_not_blank_out_ordinary_text():
    assert Redactor({"USE_TOKEN": "1"}).scrub("line 1") == "line 1"
