"""The parameters that a checkpoint's headers prove, for an architecture that is not understood."""

import re
from collections import Counter
from collections.abc import Iterator

from .checkpoint import Checkpoint, Tensor
from .config import Config
from .families.table import FAMILIES
from .families.tasks import has_language_head
from .quantization import quantization_of

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INTEGER_BITS = {"I8": 8, "U8": 8, "I16": 16, "U16": 16, "I32": 32, "U32": 32}
_NOT_FLOATS = (*_INTEGER_BITS, "I64", "BOOL")

# A header does not tell parameters from buffers, so the last part of a tensor's name has to.
_PACKED = ("weight", "weight_packed", "_blocks")
_PARAMETER = re.compile(
    r"weight|bias|\w+_proj(?:_weight|_bias)?|(?:weight|bias)_[ih]h_l\w+|weight_[gv]|original[01]|[wv][123]"
    r"|\w+_tokens?|position_embeddings|class_embedding|A_log|D|dt_bias|sinks|gamma|lambda1"
)
_DIFFUSERS_BUFFER = re.compile(r"pos_embed|pe|freqs\w*|running_\w+|\w*mask|\w*(?:mean|std)")

_DRAFT_HEAD = re.compile(r"[._](?:mtp|nextn|medusa|v_head)")
_TASK_HEAD = re.compile(r"\.(?:lm_head|cls|pooler|lm_predictions|mask_predictions|embed_out)\.")
_LAYER = re.compile(r"\.(?:layers?|h|blocks?)\.(\d{1,6})\.")
_TABLE = re.compile(r"emb|shared\.|wte|head|proj_out|decoder\.weight|output(?:_projection)?\.weight")


def is_diffusers(config: Config) -> bool:
    return "_class_name" in config.values and config.model_type not in FAMILIES


def stored_parameters(checkpoint: Checkpoint, config: Config, text: Config) -> int:
    """Leaves out whatever a loader may tie, skip or keep as a buffer."""
    bits = quantization_of(config, text).bits
    if is_diffusers(config) and not bits:  # diffusers loads every tensor, and ties none
        floats = (tensor for tensor in checkpoint.tensors() if tensor.dtype not in _NOT_FLOATS)
        return sum(tensor.elements for tensor in floats if not _DIFFUSERS_BUFFER.fullmatch(_role(tensor)))
    return sum(_parameters(tensor, bits) for tensor in _loaded(list(checkpoint.tensors()), config, text))


def stored_dtype(checkpoint: Checkpoint) -> str:
    """The floating-point type of most elements of the first file."""
    elements: Counter[str] = Counter()
    for tensor in Checkpoint(checkpoint.stored_bytes, checkpoint.headers[:1]).tensors():
        if tensor.dtype in _DTYPES:
            elements[_DTYPES[tensor.dtype]] += tensor.elements
    return max(elements, key=elements.__getitem__, default="")


def _role(tensor: Tensor) -> str:
    return tensor.name.rpartition(".")[2]


def _parameters(tensor: Tensor, bits: int) -> int:
    role = _role(tensor)
    if tensor.dtype.startswith(("F", "BF")):
        is_mask = role == "bias" and len(tensor.shape) > 1
        return tensor.elements if _PARAMETER.fullmatch(role) and not is_mask else 0
    if tensor.dtype not in _INTEGER_BITS or not role.endswith(_PACKED):
        return 0
    # Signed bytes are what mixed schemes keep their wider layers in, one weight each.
    is_packed = bits > 1 and tensor.dtype != "I8"
    return tensor.elements * (max(1, _INTEGER_BITS[tensor.dtype] // bits) if is_packed else 1)


def _loaded(tensors: list[Tensor], config: Config, text: Config) -> Iterator[Tensor]:
    layers, vocabulary = text.get("num_hidden_layers"), text.get("vocab_size")
    has_head = has_language_head(config)
    ties = [part.get("tie_word_embeddings") for part in (config, text)]
    copies = 2 if has_head and False in ties and True not in ties else 1
    tables: Counter[tuple[int, ...]] = Counter()
    # A batch norm may be frozen, and then its weights are buffers.
    batch_norms = tuple(
        t.name.removesuffix("running_mean") for t in tensors if t.name.endswith(".running_mean")
    )
    frozen = {module + role for module in batch_norms for role in ("weight", "bias")}
    for tensor in tensors:
        name, shape = "." + tensor.name, tensor.shape
        if tensor.name in frozen:
            continue
        if layer := _LAYER.search(name):
            # Layers past the config's count are those of a draft head, as in DeepSeek-V3.
            if type(layers) is int and int(layer[1]) >= layers and "vis" not in name:
                continue
            if _DRAFT_HEAD.search(name, 0, layer.start()):
                continue
        elif _DRAFT_HEAD.search(name) or (not has_head and _TASK_HEAD.search(name)):
            continue
        elif vocabulary in shape or (len(shape) == 2 and shape[0] >= 4 * shape[1] and _TABLE.search(name)):
            tables[shape] += 1
            if tables[shape] > (copies if len(shape) > 1 else 1):
                continue
        yield tensor
