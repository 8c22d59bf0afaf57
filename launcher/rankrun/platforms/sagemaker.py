"""A SageMaker training job, read from the training toolkit's environment variables or from its JSON files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankrun.core.membership import DetectionHints, Membership

_PORT = 7777
_MISSING_NODE_ADVICE = "every instance must start rankrun. To use this one alone, add --standalone."


def detect(environ: Mapping[str, str], hints: DetectionHints) -> Membership | None:
    if environ.keys() >= {"SM_HOSTS", "SM_CURRENT_HOST"}:
        own, interface = environ["SM_CURRENT_HOST"], environ.get("SM_NETWORK_INTERFACE_NAME")
        hosts = json.loads(environ.get("SM_DISTRIBUTION_HOSTS") or "[]")
        hosts = hosts if isinstance(hosts, list) and own in hosts else json.loads(environ["SM_HOSTS"])
    elif resources := _read_config(environ, "resourceconfig.json"):
        own, interface = resources.get("current_host", ""), resources.get("network_interface_name")
        hosts = _training_hosts(resources, _read_config(environ, "hyperparameters.json"))
    else:
        return None
    if not isinstance(hosts, list) or own not in hosts:
        raise ValueError(f"the list of hosts does not include {own!r}")
    names = tuple(map(str, hosts))
    # NCCL might otherwise pick one of the interfaces that do not reach the other instances.
    variables = {"NCCL_SOCKET_IFNAME": str(interface)} if interface and len(names) > 1 else {}
    return Membership(
        len(names),
        names.index(own),
        names[0],
        _PORT,
        names=names,
        advice=_MISSING_NODE_ADVICE,
        fills_gpus=True,
        variables=variables,
    )


def _training_hosts(resources: dict[str, Any], hyperparameters: dict[str, Any]) -> Any:
    """The hosts that train with this one.

    The instance groups that the job's distribution names train together. Any other is a job of its own.
    """
    try:
        groups = {each["instance_group_name"]: each["hosts"] for each in resources.get("instance_groups", ())}
        named = json.loads(hyperparameters.get("sagemaker_distribution_instance_groups", "[]"))
        own = resources.get("current_group_name")
        chosen = named if own in named else [own]
        together = [host for name, hosts in groups.items() if name in chosen for host in hosts]
    except (LookupError, TypeError) as error:
        raise ValueError(f"the instance groups are malformed: {error!r}") from error
    return together if len(groups) > 1 else resources.get("hosts")


def _read_config(environ: Mapping[str, str], name: str) -> dict[str, Any]:
    path = Path(environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"), "input/config", name)
    try:
        document = json.loads(path.read_bytes())
    except OSError:
        return {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    return document if isinstance(document, dict) else {}
