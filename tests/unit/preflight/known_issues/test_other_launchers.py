"""The warnings about --local_rank and .deepspeed_env."""

import pytest

from rankrun_preflight.known_issues import Job, check_known_issues, load_catalogue

TAKES = "parser.add_argument('--local_rank', type=int, default=-1)\nargs = parser.parse_args()\n"
USES = "if args.local_rank in (-1, 0): save()\n"
RELIES = {
    "plainly": TAKES + USES,
    "dash and dest": "p.add_argument('--local-rank', dest='gpu')\no, _ = p.parse_known_args()\nuse(o.gpu)",
    "in a function": f"def main(args): use(args.local_rank)\n{TAKES}main(args)",
    "beside LOCAL_RANK": f"{TAKES}set_device(int(os.environ['LOCAL_RANK']))\n{USES}",
    "through a copy": f"{TAKES}self.local_rank = args.local_rank",
    "before DeepSpeed corrects it": f"{TAKES}{USES}deepspeed.initialize(args=args)",
}
DOES_NOT = {
    "never used": TAKES,
    "only the engine's is used": f"{TAKES}print(engine.local_rank)",
    "a default from the environment": TAKES.replace("-1", "os.getenv('LOCAL_RANK')") + USES,
    "overwritten": f"{TAKES}args.local_rank = int(os.environ['LOCAL_RANK'])\n{USES}",
    "set by name": f"{TAKES}parser.set_defaults(local_rank=find())\n{USES}",
    "a fallback": f"{TAKES}gpu = int(os.environ.get('LOCAL_RANK', args.local_rank))",
    "a first guess": f"{TAKES}gpu = args.local_rank\nif gpu < 0: gpu = int(os.environ['LOCAL_RANK'])",
    "the other branch": f"{TAKES}if 'LOCAL_RANK' not in os.environ: use(args.local_rank)",
    "through a variable": f"{TAKES}own = os.getenv('LOCAL_RANK')\ngpu = int(own) if own else args.local_rank",
    "a last resort": f"{TAKES}def f():\n if n := os.getenv('LOCAL_RANK'): return n\n return args.local_rank",
    "set through vars": f"{TAKES}vars(args)['local_rank'] = find()\n{USES}",
    "corrected by DeepSpeed": f"{TAKES}deepspeed.initialize(args=args)\n{USES}",
    "given to TrainingArguments": f"{TAKES}TrainingArguments(local_rank=args.local_rank)",
    "TrainingArguments' own": f"{TAKES}t = TrainingArguments()\nuse(t.local_rank, trainer.args.local_rank)",
    "only TrainingArguments": f"(args,) = parser.parse_args_into_dataclasses()\n{USES}",
}


@pytest.fixture
def findings(scratch, monkeypatch):
    monkeypatch.chdir(scratch.folder)

    def findings(source="", nproc=2, environ=None, **fields):
        fields = {"sources": (scratch.write("job.py", source).name,), "imports": ("deepspeed",), **fields}
        job = Job(nproc=nproc, environ={"HOME": str(scratch.folder / "home"), **(environ or {})}, **fields)
        return check_known_issues(job, load_catalogue([])).findings

    return findings


@pytest.mark.parametrize("name", RELIES)
def test_a_script_that_relies_on_local_rank(findings, name):
    (finding,) = findings(RELIES[name])
    assert (finding.code, finding.severity) == ("local-rank-not-passed", "warning")
    assert f"'--local{'-' if 'dash' in name else '_'}rank=${{local_rank}}'" in finding.fix


@pytest.mark.parametrize("name", DOES_NOT)
def test_a_script_that_does_not(findings, name):
    assert findings(DOES_NOT[name]) == ()


def test_a_launch_in_which_local_rank_is_right(findings):
    assert findings(TAKES + USES, arguments=("--local-rank=${local_rank}",)) == ()
    assert findings(TAKES + USES, nproc=1) == ()
    assert findings(TAKES.replace("-1", "0") + USES, nproc=1, nnodes=2) == ()


def test_the_variables_of_deepspeed_env_are_listed_without_secrets(findings, scratch):
    scratch.write("home/.deepspeed_env", "NCCL_DEBUG=WARN\nLOGIN=swordfish\n")
    scratch.write(".deepspeed_env", "\ufeffNCCL_DEBUG = INFO \r\n\r\n# A=1\r\n")
    (finding,) = findings(environ={"NCCL_DEBUG": "WARN"})
    assert finding.code == "deepspeed-env-ignored"
    assert "--env NCCL_DEBUG=INFO --env LOGIN=... " in finding.fix
    assert "swordfish" not in finding.render()


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=1  # why", "1"),
        ("A= # none", ""),
        ("\u00a0export\tA='x #y' # why", "x #y"),
        ("A=x#y", "x#y"),
        ('A=-n "x"', '-n "x"'),
    ],
)
def test_comments_and_quotes_are_no_part_of_a_value(findings, scratch, line, value):
    scratch.write(".deepspeed_env", line)
    assert len(findings(environ={"A": "other"})) == 1
    assert findings(environ={"A": value}) == ()


def test_deepspeed_env_matters_only_to_a_deepspeed_job_that_lacks_it(findings, scratch):
    scratch.write("site.env", "A=1\nPATH=/opt/bin:$PATH\n")
    named = {"DS_ENV_FILE": "site.env", "PATH": "/bin"}
    assert (
        "--env A=1 before" in findings(environ=named, imports=(), arguments=("--deepspeed", "z.json"))[0].fix
    )
    assert findings(environ=named, imports=()) == ()
    assert findings(environ=named, sources=()) == ()
    assert findings(environ={**named, "A": "1"}) == ()
    assert findings(environ={**named, "A": "0"}, explicit_variables=frozenset("A")) == ()
