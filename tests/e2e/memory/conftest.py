from harness.model_configs import model_from, no_real_hub  # noqa: F401 - fixtures
