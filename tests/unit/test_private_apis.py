"""Only compat code uses the private APIs of torch, JAX and torch-xla.

A use is an import, or an attribute of something that was imported or taken from `sys.modules`. A name in a
string, as in the tables of the scan and the log reader, is not a use.
"""

import ast

import pytest

from harness import ROOT

FRAMEWORKS = ("torch", "jax", "jaxlib", "torch_xla", "torch_neuronx", "neuronx_distributed")
COMPAT = (
    "launcher/rankrun/inrank/compat/",
    # The rehearsal's worker stands in for the frameworks.
    "launcher/rankrun/rehearsal/worker/torch",
    "launcher/rankrun/rehearsal/worker/jax",
)


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    names, used = {name: name for name in FRAMEWORKS}, []
    for node in nodes:
        match node:
            case ast.Import(aliases):
                used += [alias.name for alias in aliases]
                names |= {alias.asname: alias.name for alias in aliases if alias.asname}
            case ast.ImportFrom(str(module), aliases, 0):
                imported = {alias.asname or alias.name: f"{module}.{alias.name}" for alias in aliases}
                used += imported.values()
                names |= imported
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], value) if is_in_a_framework(path := dotted_path(value, names)):
                names[name] = path
    used += [dotted_path(node, names) for node in nodes]
    return {path for path in used if is_in_a_framework(path) and any(map(is_private, path.split(".")))}


def dotted_path(node, names):
    """What an expression refers to, or an empty string."""
    match node:
        case ast.Name(name):
            return names.get(name, "")
        case ast.Attribute(value, name) | ast.Call(ast.Name("getattr"), [value, ast.Constant(str(name)), *_]):
            return f"{dotted_path(value, names)}.{name}"
        case ast.Subscript(
            ast.Attribute(attr="modules") | ast.Name("modules"), ast.Constant(str(module))
        ) | ast.Call(
            ast.Attribute(ast.Attribute(attr="modules"), "get")
            | ast.Attribute(attr="import_module")
            | ast.Name("import_module" | "__import__"),
            [ast.Constant(str(module)), *_],
        ):
            return module
    return ""


def is_in_a_framework(path):
    return path.partition(".")[0] in FRAMEWORKS


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_only_compat_code_uses_private_apis():
    files = [file for root in ("launcher", "preflight") for file in (ROOT / root).rglob("*.py")]
    uses = {
        name: private_uses(file.read_text())
        for file in files
        if not (name := str(file.relative_to(ROOT))).startswith(COMPAT)
    }
    assert len(uses) > 50
    assert {name: paths for name, paths in uses.items() if paths} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import jax._src.core",
        "from torch_xla._internal import pjrt",
        "from torch import _C",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "framework = sys.modules['torch']; framework._C",
        "getattr(sys.modules.get('torch'), '_C')",
        "importlib.import_module('jax._src')",
    ],
)
def test_a_use_is_found(source):
    assert private_uses(source)


def test_public_names_and_strings_are_not_uses():
    assert not private_uses("import torch; torch.__version__; torch.cuda.init(); TABLE = ['torch._C']")
