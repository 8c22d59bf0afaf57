"""A SageMaker training job, whose first host is node 0."""

import json
from collections.abc import Mapping

from rankrun.platforms.membership import Membership, Told

_PORT = 7777
_ADVICE = "every instance must start rankrun; to use this one alone, add --standalone."


def find(environ: Mapping[str, str], told: Told) -> Membership | None:
    if "SM_HOSTS" not in environ or "SM_CURRENT_HOST" not in environ:
        return None
    hosts, own = json.loads(environ["SM_HOSTS"]), environ["SM_CURRENT_HOST"]
    if not isinstance(hosts, list) or own not in hosts:
        raise ValueError(f"SM_HOSTS is not a list that holds {own}")
    names = tuple(map(str, hosts))
    return Membership(
        len(names), names.index(own), names[0], _PORT, names=names, advice=_ADVICE, fills_gpus=True
    )
