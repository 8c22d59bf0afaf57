"""Lightning's cluster environment in one SLURM task that has two ranks. tests/cluster has a whole requeue."""


def test_lightning_follows_the_ranks_and_keeps_its_requeue(lab):
    lab.script("""
        import torch
        import importlib, pickle, lightning, lightning_fabric, pytorch_lightning

        def describe(trainer):
            environment = trainer.strategy.cluster_environment
            environment.validate_settings(num_devices=2, num_nodes=1)
            assert (environment.global_rank(), environment.world_size()) == (rank, 2)
            assert b"rankrun" not in pickle.dumps(environment)
            return getattr(environment, "requeue_signal", None)

        two = dict(accelerator="cpu", devices=2, strategy="ddp")
        for package, fabric in ((lightning, lightning.fabric), (pytorch_lightning, lightning_fabric)):
            environments = importlib.import_module(f"{fabric.__name__}.plugins.environments")
            assert describe(package.Trainer(**two)) == signal.SIGUSR1
            assert describe(package.Trainer(**two, plugins=[environments.TorchElasticEnvironment()])) is None
            for make in (package.Trainer, fabric.Fabric):
                own = environments.SLURMEnvironment(requeue_signal=signal.SIGUSR2)
                assert describe(make(**two, plugins=[own])) == signal.SIGUSR2
        os.environ["SLURM_JOB_NAME"] = "bash"  # Lightning's way to ignore SLURM
        assert describe(lightning.Trainer(**two)) is None
        print("done")
    """)
    task = {"SLURM_NTASKS": "1", "SLURM_NTASKS_PER_NODE": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    assert lab.run("--no-preflight --nproc 2 job.py", env=task).out == "done\n" * 2
