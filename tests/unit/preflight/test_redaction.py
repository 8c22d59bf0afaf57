import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankrun_preflight.redaction import Redactor, looks_secret


@pytest.mark.parametrize(
    "name",
    """HF_TOKEN WANDB_API_KEY AWS_SECRET_ACCESS_KEY --password db.pass MY_TOKEN_2 MYSQL_PWD --pwd DB_PW
    SSHPASS SENTRY_DSN SLACK_WEBHOOK_URL AZURE_STORAGE_CONNECTION_STRING GITHUB_PAT""".split(),
)
def test_secret_names(name):
    assert looks_secret(name)


@pytest.mark.parametrize(
    "name",
    "TOKENIZERS_PARALLELISM --max-tokens --tokenizer --pad_token --text_key MONKEY PATH PWD OLDPWD".split(),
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
        ["redis://:swordfish@db:6379/0"],
        ["postgres://me:a@swordfish@db/x"],
        ["postgres://me:a/swordfish@db/x"],
        ["https://0123456789swordfish@errors.example.org/1"],
        ["me:swordfish@tcp(db:3306)/x"],
        ["host=db password=swordfish"],
        ["Server=db;UID=me;PWD=swordfish;"],
        ["https://hooks.slack.com/services/T0/B0/swordfish"],
        ["https://discord.com/api/webhooks/1/swordfish"],
        ["https://example.org/data?version=1&sig=swordfish"],
        ['{"api_key": "swordfish"}'],
        ["--login", "0123456789swordfish0123"],
        ["-c", "train --token swordfish"],
    ],
)
def test_arguments_lose_their_secret_but_can_still_be_compared(arguments):
    shown = Redactor({}, arguments).arguments
    assert "swordfish" not in " ".join(shown)
    assert shown != Redactor({}, [word.replace("sword", "gold") for word in arguments]).arguments


def test_a_short_value_does_not_blank_out_ordinary_text():
    assert Redactor({"USE_TOKEN": "1"}).scrub("line 1") == "line 1"


@pytest.mark.parametrize(
    "text",
    [
        'File "/work/project/train.py", line 3',
        "login(token=args.token, key=name)",
        "tcp://[::1]:29500 and http://gpu01:8080/a@b",
        "https://github.com/pytorch/pytorch/issues/1",
        "there is no file /work/project",
    ],
)
def test_ordinary_text_is_left_alone(text):
    environ = {
        "PWD": "/work/project",
        "CONTAINER_PWD": "/work/project",
        "PYTHONPATH": "/opt/token:/work/project",
        "GOOGLE_APPLICATION_CREDENTIALS": "/work/project/key.json",
    }
    assert Redactor(environ).scrub(text) == text


@pytest.mark.parametrize(
    ("value", "printed"),
    [
        ("redis://:sword%21fish@db", "sword!fish"),
        ("host=db password=swordfish", "swordfish"),
        ("0123456789swordfish0123", "0123456789swordfish0123"),
        ("--secret 'sword\\fish'", repr("sword\\fish")),
    ],
)
def test_a_secret_inside_any_variable_is_known_when_it_is_printed_alone(value, printed):
    assert "fish" not in Redactor({"ANYTHING": value}).scrub(f"cannot log in with {printed} here")


KEY = "q7Zr-X2m9_Kd4w.Vb8/n5Ty+3Hs6"
FRAMES = [
    "failed: {head}",
    "failed: {head}\n",
    "{tail} failed",
    "a {head}... (1f)",
    "a {head}\n...\n{tail} b",
]


@given(st.integers(6, len(KEY)), st.sampled_from(FRAMES))
def test_the_piece_of_a_secret_that_a_cut_leaves_is_masked(length, frame):
    scrub = Redactor({"API_KEY": KEY}).scrub
    scrubbed = scrub(frame.format(head=KEY[:length], tail=KEY[-length:]))
    assert not any(KEY[start : start + 4] in scrubbed for start in range(len(KEY) - 3))
    assert scrub(scrubbed) == scrubbed


def test_a_secret_that_is_cut_at_both_ends_is_masked():
    assert KEY[5:20] not in Redactor({"API_KEY": KEY}).scrub(f"a ...{KEY[5:20]}... b")


@pytest.mark.parametrize(
    ("kind", "name", "value", "form"),
    [
        ("variable", "NCCL_ALGO", "Ring,Tree", "Ring,Tree"),
        ("variable", "NCCL_BUFFSIZE", "4194304", "4194304"),
        ("variable", "LD_LIBRARY_PATH", "/nix/store/0a1b2c3d4e5f6g7h8i9j0k-cuda/lib", "/nix"),
        ("variable", "ANYTHING", "true", "true"),
        ("variable", "ANYTHING", "4821", "<hidden"),
        ("variable", "NCCL_ANYTHING", "text", "<hidden"),
        ("variable", "NCCL_ALGO", "redis://:pw@db", "<secret"),
        ("compiler flag", "xla_disable_hlo_passes", "a,b", "a,b"),
        ("argument", "--lr", "3e-4", "3e-4"),
        ("argument", "--max_steps", "1000000", "1000000"),
        ("argument", "--code", "493817", "<hidden"),
        ("argument", "--password", "1", "<secret"),
        ("argument", "--model_name_or_path", "meta-llama/Llama-3.1-8B", "meta-llama"),
        ("argument", "--revision", "0a1b2c3d4e" * 4, "0a1b"),
        ("argument", "--anything", "conf/run.yaml", "conf/run.yaml"),
        ("argument", "--data_dir", "s3://bucket/data", "s3://bucket/data"),
        ("argument", "--data_dir", "https://example.org/unlisted", "<hidden"),
    ],
)
def test_only_listed_settings_are_shown(kind, name, value, form):
    assert Redactor({}).shown(kind, name, value).startswith(form)


def test_a_password_that_begins_like_a_path_is_scrubbed_and_a_working_directory_is_not(tmp_path):
    scrub = Redactor({"MYSQL_PWD": "/Hunter22x", "JOB_PWD": str(tmp_path)}).scrub
    assert "Hunter22x" not in scrub("login failed for /Hunter22x")
    assert scrub(f"in {tmp_path}") == f"in {tmp_path}"


def test_a_frame_keeps_its_file_although_that_is_named_like_a_secret():
    frame = 'File "/data/Llama3FinetuneRun20240101/train.py", line 3'
    text = Redactor({"EXP": "Llama3FinetuneRun20240101"}).scrub(
        f"{frame}\nKeyError: Llama3FinetuneRun20240101"
    )
    assert text.startswith(f"{frame}\nKeyError: <secret ")
