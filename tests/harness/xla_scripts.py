"""Scripts for the real torch-xla."""

import json

STYLES = {
    "launch": "torch_xla.launch(work, args=(7,))",
    "spawn": "xmp.spawn(work, args=(7,))",
    "rendezvous": "dist.init_process_group('xla', init_method='xla://'); work(rank, 7)",
    "rankrun": "import rankrun; rankrun.spawn(work, args=(7,))",
}
SCRIPT = """
    import torch, torch.distributed as dist
    import torch_xla, torch_xla.distributed.xla_backend, torch_xla.distributed.xla_multiprocessing as xmp
    def work(index, value):
        in_place = __name__ == "__main__"
        print(json.dumps([index, (torch.ones(2, device="xla") * value).sum().item(), in_place]))
    if __name__ == "__main__":
        {}
"""
_DERIVE = """
    from torch_xla._internal import neuron, tpu
    for environ in json.load(open("given.json")):
        os.environ.clear()
        os.environ.update(environ)
        place = int(environ["LOCAL_RANK"]), int(environ["LOCAL_WORLD_SIZE"])
        if sys.argv[1] == "tpu":
            tpu.configure_topology(*place)
        else:
            neuron.configure_pjrt_environment()
            neuron.initialize_env(*place)
        print(json.dumps(dict(os.environ)))
"""


def derive(lab, python, device, environs):
    """Returns what torch-xla's own set-up code makes of each rank's environment."""
    lab.script(_DERIVE, "derive.py")
    lab.write("given.json", json.dumps(environs))
    return list(map(json.loads, lab.run(f"derive.py {device}", command=(python,)).out.splitlines()))
