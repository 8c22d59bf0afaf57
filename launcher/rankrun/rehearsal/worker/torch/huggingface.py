"""`from_pretrained` without weights: the model is built from its config alone."""

from typing import Any

import torch

from rankrun.rehearsal.worker import journal
from rankrun.rehearsal.worker.imports import after_import

_FOR_THE_HUB = ("cache_dir", "revision", "subfolder", "token", "local_files_only")


def adapt() -> None:
    after_import("transformers.modeling_utils", _adapt_models)


def _adapt_models(modeling: Any) -> None:
    base = modeling.PreTrainedModel
    base.from_pretrained = classmethod(_from_config_alone)
    from_config = base._from_config.__func__

    def with_own_attention(model: Any, /, config: Any, **options: Any) -> Any:
        asked = options.get("attn_implementation") or getattr(config, "_attn_implementation", None)
        if isinstance(asked, str) and ("flash" in asked or "flex" in asked):
            journal.note(f"sdpa stands in for {asked}")
            is_unmasked = "flash" in asked and getattr(model, "_supports_attention_backend", False)
            options["attn_implementation"] = _unmasked_sdpa(modeling) if is_unmasked else "sdpa"
        return from_config(model, config, **options)

    base._from_config = classmethod(with_own_attention)


def _unmasked_sdpa(modeling: Any) -> str:
    """Flash attention gets no square mask, and transformers makes none for a name that it does not know."""
    modeling.AttentionInterface.register(name := "unmasked", modeling.ALL_ATTENTION_FUNCTIONS["sdpa"])
    return name


def _from_config_alone(model_class: Any, name: Any, *args: Any, **options: Any) -> Any:
    config = options.pop("config", None)
    if not hasattr(config, "model_type"):
        where = {key: options[key] for key in _FOR_THE_HUB if options.get(key) is not None}
        config = model_class.config_class.from_pretrained(config or name, **where)
        for key in [key for key in options if key not in ("dtype", "torch_dtype") and hasattr(config, key)]:
            setattr(config, key, options[key])
    if options.get("quantization_config") or getattr(config, "quantization_config", None):
        raise NotImplementedError("quantised weights cannot be rehearsed; try rankrun memory")
    if options.get("tp_plan") or options.get("distributed_config"):
        raise NotImplementedError("from_pretrained's own tensor parallelism cannot be rehearsed")
    attention = {key: options[key] for key in ["attn_implementation"] if options.get(key)}
    model = model_class._from_config(config, **attention, **_dtype(config, options))
    model.name_or_path = model.config._name_or_path = str(name)
    if (places := options.get("device_map")) not in (None, "cpu", "meta"):
        if places in ("auto", "balanced", "sequential") or (isinstance(places, dict) and len(places) > 1):
            journal.spread("the whole model is put on one device, whatever its device_map")
        if journal.role.kind == "gpu":
            model.cuda()
    return (model.eval(), {}) if options.get("output_loading_info") else model.eval()


def _dtype(config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Since transformers 5 the default is the checkpoint's own."""
    import transformers

    is_recent = int(transformers.__version__.partition(".")[0]) >= 5
    keyword, default = ("dtype", "auto") if is_recent else ("torch_dtype", torch.float32)
    dtype = options.get("dtype") or options.get("torch_dtype") or default
    if dtype == "auto":
        dtype = getattr(config, keyword, None) or torch.float32
    return {keyword: getattr(torch, dtype) if isinstance(dtype, str) else dtype}
