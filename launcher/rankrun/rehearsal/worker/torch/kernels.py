"""Where a CPU's kernel keeps other tensors than a GPU's, stands in with one that keeps the same."""

import functools
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from rankrun.rehearsal.worker.torch.placing import is_on_device

_AUTOCAST_STATE = "is_autocast_enabled set_autocast_enabled get_autocast_dtype set_autocast_dtype".split()


def adapt() -> None:
    _autocast_as_on_the_host()
    torch.nn.modules.batchnorm.sync_batch_norm.apply = _sync_batch_norm
    for name in ("softmax", "log_softmax", "layer_norm"):
        setattr(functional, name, _widening(getattr(functional, name)))
    for name, stand_in in (
        ("scaled_dot_product_attention", _attention),
        ("dropout", _dropout),
        ("rms_norm", _rms_norm),
    ):
        if hasattr(functional, name):
            original = getattr(functional, name)
            setattr(functional, name, functools.wraps(original)(_bound(stand_in, original)))


def _bound(stand_in: Any, original: Any) -> Any:
    return lambda *args, **kwargs: stand_in(original, *args, **kwargs)


def _attention(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The kernel that a GPU would choose, of which the shapes are all that is needed."""
    if query.dim() != 4 or not is_on_device(query):
        return original(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
    aten = torch.ops.aten
    if attn_mask is None and query.element_size() == 2 and key.shape[-1] == value.shape[-1]:
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    efficient = aten._scaled_dot_product_efficient_attention
    for_backward = torch.is_grad_enabled()
    return efficient(query, key, value, attn_mask, for_backward, dropout_p, is_causal, scale=scale)[0]


def _dropout(original: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """A GPU keeps a mask of bytes."""
    if training and 0 < p < 1 and not inplace and is_on_device(input):
        return torch.native_dropout(input, p, True)[0]
    return original(input, p, training, inplace)


def _rms_norm(
    original: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Any:
    """A GPU's is fused, and keeps only its input, as layer_norm does."""
    if type(input) is not torch.Tensor or (weight is not None and weight.dtype != input.dtype):
        return original(input, normalized_shape, weight, eps)
    return torch.layer_norm(input, normalized_shape, weight, None, eps or 1e-6)


def _sync_batch_norm(
    input: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    eps: float,
    momentum: float,
    group: Any,
    size: int,
) -> Any:
    """Its kernels exist only for GPUs. The backward pass's all-reduce is left out."""
    own = input.new_empty(2 * input.shape[1] + 1, dtype=torch.float32)
    torch.distributed.all_gather_into_tensor(own.new_empty(size * own.numel()), own, group)
    return torch.batch_norm(input, weight, bias, mean, variance, True, momentum, eps, False)


def _widening(function: Any) -> Any:
    """CUDA's autocast runs these in fp32, and the CPU's does not."""

    @functools.wraps(function)
    def widened(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return function(input, *args, **kwargs)
        if function.__name__ == "layer_norm":
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        return function(input.float(), *args, **kwargs)

    return widened


def _autocast_as_on_the_host() -> None:
    begin = torch.autocast.__init__

    def on_the_host(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type.startswith("cuda"):
            device_type, is_nested = "cpu", torch.is_autocast_enabled("cpu")
            dtype = dtype or (torch.get_autocast_dtype("cpu") if is_nested else torch.float16)
        begin(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = on_the_host
    for name in _AUTOCAST_STATE:
        setattr(torch, name, _about_the_host(getattr(torch, name)))


def _about_the_host(function: Any) -> Any:
    return lambda *args: function("cpu", *(each for each in args if not isinstance(each, str)))
