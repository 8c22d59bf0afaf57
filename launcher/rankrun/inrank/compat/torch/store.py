"""Lets a script choose a port of its own. Under torchrun it would wait there for ever."""

import os
from typing import Any

_HOSTED = "TORCHELASTIC_USE_AGENT_STORE"


def adapt(rendezvous: Any) -> None:
    create_store = rendezvous._create_c10d_store

    def create_own_store_too(hostname: str, port: int, *more: Any, **options: Any) -> Any:
        if os.environ.get(_HOSTED) == "True" and str(port) != os.environ.get("RANKRUN_STORE_PORT", str(port)):
            os.environ[_HOSTED] = "False"
            try:
                return create_store(hostname, port, *more, **options)
            except RuntimeError as error:
                if "in use" not in str(error):  # else the script hosts that store itself
                    raise
            finally:
                os.environ[_HOSTED] = "True"
        return create_store(hostname, port, *more, **options)

    rendezvous._create_c10d_store = create_own_store_too
