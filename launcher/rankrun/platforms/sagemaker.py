"""A SageMaker training job, with or without the toolkit that turns its files into variables."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankrun.core.membership import Membership, PlatformValue

_PORT = 7777
_ADVICE = "every instance must start rankrun; to use this one alone, add --standalone."


def find(environ: Mapping[str, str], told: PlatformValue) -> Membership | None:
    if environ.keys() >= {"SM_HOSTS", "SM_CURRENT_HOST"}:
        own, interface = environ["SM_CURRENT_HOST"], environ.get("SM_NETWORK_INTERFACE_NAME")
        hosts = json.loads(environ.get("SM_DISTRIBUTION_HOSTS") or "[]")
        hosts = hosts if isinstance(hosts, list) and own in hosts else json.loads(environ["SM_HOSTS"])
    elif resources := _read(environ, "resourceconfig.json"):
        own, interface = resources.get("current_host", ""), resources.get("network_interface_name")
        hosts = _training_hosts(resources, _read(environ, "hyperparameters.json"))
    else:
        return None
    if not isinstance(hosts, list) or own not in hosts:
        raise ValueError(f"the hosts are not a list that holds {own!r}")
    names = tuple(map(str, hosts))
    # An instance has other interfaces too, which lead nowhere.
    variables = {"NCCL_SOCKET_IFNAME": str(interface)} if interface and names[1:] else {}
    return Membership(
        len(names),
        names.index(own),
        names[0],
        _PORT,
        names=names,
        advice=_ADVICE,
        fills_gpus=True,
        variables=variables,
    )


def _training_hosts(resources: dict[str, Any], hyperparameters: dict[str, Any]) -> Any:
    """Of several instance groups, those that the job names train together; else each is a job of its own."""
    try:
        groups = {each["instance_group_name"]: each["hosts"] for each in resources.get("instance_groups", ())}
        named = json.loads(hyperparameters.get("sagemaker_distribution_instance_groups", "[]"))
        own = resources.get("current_group_name")
        chosen = named if own in named else [own]
        together = [host for name, hosts in groups.items() if name in chosen for host in hosts]
    except (LookupError, TypeError) as error:
        raise ValueError(f"the instance groups are malformed: {error!r}") from error
    return together if len(groups) > 1 else resources.get("hosts")


def _read(environ: Mapping[str, str], name: str) -> dict[str, Any]:
    path = Path(environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "input/config", name)
    try:
        document = json.loads(path.read_bytes())
    except OSError:
        return {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    return document if isinstance(document, dict) else {}
