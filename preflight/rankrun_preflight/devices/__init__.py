"""The devices check: whether this host's accelerators and limits suit the job."""

from rankrun_preflight.devices.check import DeviceRequest, RuntimeFacts, check_devices

__all__ = ["DeviceRequest", "RuntimeFacts", "check_devices"]
