import os

import sitelib
import torch.distributed as dist


def save():
    if sitelib.is_leader():
        sitelib.Store().save()


def evaluate():
    if int(os.environ["SITE_RANK"]) == 0:
        sitelib.wait_for_all()


dist.init_process_group()
save()
evaluate()
