"""The devices check: whether this host's accelerators and limits suit the job, and whether it has faults."""

from rankrun_preflight.devices.check import DeviceRequest, RuntimeFacts, check_devices
from rankrun_preflight.devices.health import HARDWARE_FAULTS

__all__ = ["HARDWARE_FAULTS", "DeviceRequest", "RuntimeFacts", "check_devices"]
