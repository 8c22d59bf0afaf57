"""The devices check: whether this host's accelerators and limits suit the job."""

from rankrun_preflight.devices.check import DeviceRequest, check_devices

__all__ = ["DeviceRequest", "check_devices"]
