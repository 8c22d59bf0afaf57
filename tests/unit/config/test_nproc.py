from rankrun.config import nproc
from rankrun.config.settings import Settings
from rankrun.core.membership import Membership
from rankrun.core.plan import Command


def test_the_script_is_inspected_once(monkeypatch):
    calls = []

    async def inspect(command, environ):
        calls.append(command)
        return "it cannot be inspected"

    monkeypatch.setattr(nproc, "inspect_script", inspect)
    # Both the rule for granted GPUs and the rule for torch-xla need the script.
    environ = {"CUDA_VISIBLE_DEVICES": "0,1", "NEURONCORE_NUM_DEVICES": "2"}
    monkeypatch.setattr(nproc, "take_inventory", lambda _: nproc.Inventory("nvidia", count=2))
    member = Membership(nnodes=1, node_rank=0, host="a", fills_gpus=True)
    command, settings = Command("script", "x.py", (), "python"), Settings({}, environ)
    assert nproc.ranks_per_node(settings, command, environ, member) == 1
    assert (calls, settings.notes) == ([command], [])
