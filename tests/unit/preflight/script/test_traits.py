"""What a script is proven to do, and similar scripts that may never do it."""

import textwrap

import pytest

from rankrun_preflight.script.facts import inspect_python
from rankrun_preflight.script.traits import (
    COMMUNICATOR,
    NCCL_WORLD,
    OPENS_DEVICE,
    OWN_GPU,
    WHOLE_WORLD,
    find_traits,
    is_proven,
)

START = "import os, sys, torch, torch.distributed as dist\n"
INIT = "dist.init_process_group('nccl')"
CERTAIN = {
    "top level": INIT,
    "by name": "from torch.distributed import init_process_group as init\ninit(backend='nccl')",
    "main": f"def main(): {INIT}\nif __name__ == '__main__': sys.exit(main())",
    "constant": "BACKEND = 'nccl'\ndef setup(name): dist.init_process_group(name)\nsetup(BACKEND)",
    "default": "def setup(name='nccl'): dist.init_process_group(name)\nsetup()",
    "method": f"class Job:\n  def __init__(self): self.setup()\n  def setup(self): {INIT}\nJob()",
    "inherited": f"class Base:\n  def run(self): {INIT}\nclass Job(Base): pass\nJob().run()",
    "recorded": f"@torch.distributed.elastic.multiprocessing.errors.record\ndef main(): {INIT}\nmain()",
    "runner": f"from absl import app\ndef main(argv): {INIT}\napp.run(main)",
    "both arms": f"if args.timeout: {INIT}\nelse: {INIT}",
    "once": f"if dist.is_available() and not dist.is_initialized(): {INIT}",
    "launched": f"ddp = int(os.environ.get('RANK', -1)) != -1\nif ddp and 'WORLD_SIZE' in os.environ: {INIT}",
    "after a check": f"if not args.data: raise ValueError\nif not args.out: sys.exit('no output')\n{INIT}",
    "cleaned up": f"try: {INIT}\nfinally: print('done')",
    "raised again": f"try: {INIT}\nexcept RuntimeError: raise",
    "after recursion": f"{INIT}\ndef again(): args.more and again()\nagain()",
    "own module": "from library import setup\nsetup()",
    "module's constant": "import library\ndist.init_process_group(library.BACKEND)",
    "other variable set": f"os.environ['SEED'] = '1'\nif 'RANK' in os.environ: {INIT}",
    "on import": "import starts_at_once",
}
UNCERTAIN = {
    "comment": f"# {INIT}",
    "docstring": f'"""{INIT}"""',
    "unused string": f'EXAMPLE = "{INIT}"',
    "never called": f"def setup(): {INIT}",
    "dead": f"if False: {INIT}",
    "switched off": f"SYNC = False\nif SYNC: {INIT}",
    "option": f"if args.sync: {INIT}",
    "short circuit": f"args.sync and {INIT}",
    "large world": f"if int(os.environ['WORLD_SIZE']) > 8: {INIT}",
    "one size": f"if int(os.environ['WORLD_SIZE']) != 7: {INIT}",
    "fallback": f"try: {INIT}\nexcept RuntimeError: dist.init_process_group()",
    "exit in finally": f"try: {INIT}\nfinally: os._exit(0)",
    "suppressed": f"with contextlib.suppress(Exception): {INIT}",
    "loop": f"for job in jobs: {INIT}",
    "case": f"match args.mode:\n  case 'train': {INIT}",
    "earlier return": f"def main():\n  if args.dry: return\n  {INIT}\nmain()",
    "earlier exit": f"def check():\n  if not torch.cuda.device_count(): sys.exit()\ncheck()\n{INIT}",
    "earlier raise of an exit": f"if args.dry: raise SystemExit\n{INIT}",
    "replaced process": f"if args.again: os.execv(sys.executable, sys.argv)\n{INIT}",
    "generator": f"def setup():\n  {INIT}\n  yield\nsetup()",
    "coroutine": f"async def setup(): {INIT}\nsetup()",
    "lambda": f"setup = lambda: {INIT}",
    "callback": f"def setup(): {INIT}\nregister(setup)",
    "decorated": f"@only_on_gpus\ndef setup(): {INIT}\nsetup()",
    "overridden": f"class A:\n  def run(self): {INIT}\nclass B(A):\n  def run(self): pass\nB().run()",
    "other argument": "def setup(name='nccl'): dist.init_process_group(name)\nsetup(**options)",
    "reassigned": "name = 'nccl'\nif args.cpu: name = None\ndist.init_process_group(name)",
    "global": "name = 'nccl'\ndef cpu():\n  global name\n  name = None\ncpu()\ndist.init_process_group(name)",
    "configured": "name = 'nccl'\nexec(open('settings.py').read())\ndist.init_process_group(name)",
    "patched": f"dist.init_process_group = print\n{INIT}",
    "formed before": f"import cluster\ncluster.start()\nif not dist.is_initialized(): {INIT}",
    "nonlocal": "def main():\n  name = 'nccl'\n  def cpu():\n    nonlocal name\n    name = None\n  cpu()\n"
    "  dist.init_process_group(name)\nmain()",
    "module given away": "import library\nparser.parse_args(namespace=library)\n"
    "dist.init_process_group(library.BACKEND)",
    "its names": "import library\nlibrary.__dict__.update(args)\ndist.init_process_group(library.BACKEND)",
    "variable set": f"os.environ['WORLD_SIZE'] = '1'\nif int(os.environ['WORLD_SIZE']) > 1: {INIT}",
    "variable removed": f"os.environ.pop('RANK')\nif 'RANK' in os.environ: {INIT}",
    "exit from a table": f"def prepare(): sys.exit(0)\nSTEPS = [prepare]\nSTEPS[args.step]()\n{INIT}",
    "main block of a module": "import library",
}


@pytest.fixture
def traits_of(tmp_path):
    (tmp_path / "library.py").write_text(
        f"{START}BACKEND = 'nccl'\ndef setup(): {INIT}\nif __name__ == '__main__': setup()"
    )
    (tmp_path / "starts_at_once.py").write_text(START + INIT)

    def traits_of(source):
        (tmp_path / "job.py").write_text(START + textwrap.dedent(source))
        facts = inspect_python("script", str(tmp_path / "job.py"))
        assert facts.problem is None
        return facts.traits

    return traits_of


@pytest.mark.parametrize("name", CERTAIN)
def test_a_call_that_is_certain_to_run(traits_of, name):
    assert is_proven(traits_of(CERTAIN[name]), NCCL_WORLD, has_peers=False)


@pytest.mark.parametrize("name", UNCERTAIN)
def test_a_call_that_may_never_run(traits_of, name):
    # The second fact shows that the analysis ran, and did not merely break.
    traits = traits_of(f"dist.barrier()\n{UNCERTAIN[name]}")
    assert not is_proven(traits, NCCL_WORLD, has_peers=True, has_gpu=True)
    assert is_proven(traits, COMMUNICATOR, has_peers=True, has_gpu=True)


def test_a_library_in_a_checkout_is_known_by_its_names(traits_of, tmp_path):
    (tmp_path / "accelerate.py").write_text("class Accelerator: pass")
    assert is_proven(
        traits_of("from accelerate import Accelerator\nAccelerator()"), "torch-distributed", True
    )


def test_what_is_known_of_the_launch_decides_a_branch(traits_of):
    traits = traits_of(f"if int(os.getenv('WORLD_SIZE', 1)) > 1 and torch.cuda.is_available(): {INIT}")
    known = [(peers, gpu) for peers in (False, True) for gpu in (False, True)]
    assert [each for each in known if is_proven(traits, NCCL_WORLD, *each)] == [(True, True)]


@pytest.mark.parametrize(
    ("source", "fact", "expected"),
    [
        ("dist.all_reduce(x)", COMMUNICATOR, True),
        ("dist.all_reduce(x, group=leaders)", COMMUNICATOR, False),
        ("dist.barrier(leaders)", COMMUNICATOR, False),
        ("torch.nn.parallel.DistributedDataParallel(model)", COMMUNICATOR, True),
        ("torch.cuda.set_device(int(os.environ['LOCAL_RANK']))", OWN_GPU, True),
        ("torch.cuda.set_device(int(os.environ['LOCAL_RANK']) % count)", OWN_GPU, False),
        (INIT, WHOLE_WORLD, True),
        ("dist.init_process_group('nccl', world_size=int(os.environ['WORLD_SIZE']))", WHOLE_WORLD, True),
        ("dist.init_process_group('nccl', world_size=1)", WHOLE_WORLD, False),
        ("dist.init_process_group('nccl', world_size=args.team)", WHOLE_WORLD, False),
        ("import jax.numpy as jnp; jnp.ones(1)", OPENS_DEVICE, True),
        ("import jax; jax.tree_util.tree_leaves(x)", OPENS_DEVICE, False),
        ("import transformers\nclass Own(transformers.Trainer): pass\nOwn()", "torch-distributed", True),
        ("import transformers\nclass Own(transformers.Trainer): pass", "torch-distributed", False),
    ],
)
def test_what_a_call_proves(traits_of, source, fact, expected):
    assert is_proven(traits_of(source), fact, has_peers=True) == expected


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("backend = 'nccl'", True),
        ("backend = 'cpu:gloo,cuda:nccl'", True),
        ("mark = '#'; backend = 'nccl'", True),
        ("# backend = 'nccl'", False),
        ('"""\nbackend = "nccl"\n"""', False),
        ("add_argument('--shards', help='needs no nccl')", False),
    ],
)
def test_comments_and_prose_give_no_traits(source, found):
    assert ("nccl" in find_traits([source.encode()])) == found


@pytest.mark.parametrize(
    ("name", "trait"),
    [
        ("LIBTPU_INIT_ARGS", "sets-network"),
        ("MEGASCALE_PORT", "sets-network"),
        ("TPU_PROCESS_BOUNDS", "picks-device"),
    ],
)
def test_a_script_that_sets_a_tpus_variables_is_not_what_the_probe_tries(name, trait):
    assert trait in find_traits([f"os.environ['{name}'] = chosen".encode()])
    assert trait not in find_traits([f"print(os.environ['{name}'])".encode()])
