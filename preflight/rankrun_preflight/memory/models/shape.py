"""A model as the estimates see it: a transformer's dimensions, and the parameter counts that follow."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

# "rms-fp32" applies its weight while still in fp32, as Gemma's norm does, and so saves more.
Norm = Literal["rms", "rms-fp32", "layer"]
# "unfused" is a GELU written as separate tensor operations, as GPT-2's is.
Activation = Literal["kernel", "relu", "unfused"]


def ceil_div(total: int, parts: int) -> int:
    """The largest part when `total` is split as evenly as possible."""
    return -(-total // parts)


class Matrix(NamedTuple):
    """The weight of one linear layer."""

    role: str  # q, k, v, o, gate, up, down or router, as in --lora-targets
    inputs: int
    outputs: int
    bias: bool = False

    @property
    def parameters(self) -> int:
        return (self.inputs + 1 if self.bias else self.inputs) * self.outputs


@dataclass(frozen=True)
class Latent:
    """The low-rank projections of multi-head latent attention."""

    query_rank: int  # 0 if queries are projected directly
    kv_rank: int
    rope_dim: int  # the part of head_dim that all heads' keys share
    value_dim: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    rotary: bool = True
    one_projection: bool = False  # queries, keys and values come from one fused matmul
    dropout: bool = False
    window: int = 0  # the sliding window in tokens; 0 for full attention
    latent: Latent | None = None

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def value_width(self) -> int:
        return self.kv_heads * (self.latent.value_dim if self.latent else self.head_dim)

    @property
    def output_width(self) -> int:
        return self.value_width * self.heads // self.kv_heads

    @property
    def cached_width(self) -> int:
        """The values per token in the KV cache."""
        latent = self.latent
        return latent.kv_rank + latent.rope_dim if latent else self.key_width + self.value_width

    def matrices(self, hidden: int) -> list[Matrix]:
        output = Matrix("o", self.output_width, hidden, self.output_bias)
        if (latent := self.latent) is None:
            widths = {"q": self.query_width, "k": self.key_width, "v": self.value_width}
            return [*(Matrix(role, hidden, width, self.qkv_bias) for role, width in widths.items()), output]
        to_query = [Matrix("q", hidden, latent.query_rank, self.qkv_bias)] if latent.query_rank else []
        return [
            *to_query,
            Matrix("q", latent.query_rank or hidden, self.query_width),
            Matrix("k", hidden, latent.kv_rank + latent.rope_dim, self.qkv_bias),
            Matrix("v", latent.kv_rank, self.key_width - self.heads * latent.rope_dim + self.value_width),
            output,
        ]

    def split(self, tp: int) -> "Attention":
        """One TP rank's part. Heads stay whole, and are replicated or padded if they do not divide."""
        return replace(self, heads=ceil_div(self.heads, tp), kv_heads=ceil_div(self.kv_heads, tp))


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool = True
    bias: bool = False
    activation: Activation = "kernel"

    @property
    def projected_width(self) -> int:
        """The width of the gate and up projections' outputs together."""
        return 2 * self.width if self.gated else self.width

    def matrices(self, hidden: int) -> list[Matrix]:
        roles = ("gate", "up") if self.gated else ("up",)
        into = [Matrix(role, hidden, self.width, self.bias) for role in roles]
        return [*into, Matrix("down", self.width, hidden, self.bias)]

    def split(self, tp: int) -> "Mlp":
        return replace(self, width=ceil_div(self.width, tp))


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # per token
    each: Mlp


@dataclass(frozen=True)
class Layer:
    hidden: int
    attention: Attention
    mlp: Mlp | None  # in a layer with experts, the shared expert
    experts: Experts | None = None
    cross_attention: Attention | None = None
    norms: int = 2  # how many norms act on the hidden state
    vector_parameters: int = 0  # those outside the linear layers: norms, gates, attention sinks
    parallel: bool = False  # attention and MLP read the same input

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        """All matrices but those of the routed experts."""
        parts = (self.attention, self.cross_attention, self.mlp)
        router = [Matrix("router", self.hidden, self.experts.count)] if self.experts else []
        return (*(matrix for part in parts if part for matrix in part.matrices(self.hidden)), *router)

    @cached_property
    def expert_parameters(self) -> int:
        if self.experts is None:
            return 0
        return self.experts.count * sum(m.parameters for m in self.experts.each.matrices(self.hidden))

    @cached_property
    def parameters(self) -> int:
        return sum(m.parameters for m in self.matrices) + self.vector_parameters + self.expert_parameters

    def split(self, tp: int) -> "Layer":
        """What one tensor-parallel rank holds."""
        return replace(
            self,
            attention=self.attention.split(tp),
            cross_attention=self.cross_attention and self.cross_attention.split(tp),
            mlp=self.mlp and self.mlp.split(tp),
            experts=self.experts and replace(self.experts, each=self.experts.each.split(tp)),
        )


class LayerGroup(NamedTuple):
    """A number of identical layers. Where kinds of layer alternate, each kind is one group."""

    layer: Layer
    length: int


@dataclass(frozen=True)
class Shape:
    """The dimensions of a whole transformer."""

    hidden: int
    vocabulary: int
    layer_groups: tuple[LayerGroup, ...]  # an encoder's come before its decoder's
    has_head: bool = True  # whether it has an LM head, which projects to the vocabulary
    tied: bool = False
    generates: bool = True  # false for an encoder, which has no KV cache
    norm: Norm = "rms"
    dropout: bool = False  # on the output of each block
    capped_logits: bool = False
    learned_positions: int = 0  # the longest sequence, if positions are embedded
    input_parameters: int = 0  # before the layers, besides the token embedding: positions, vision towers
    output_parameters: int = 0  # after the layers, besides the head: the last norm, a pooler
    embedding_width: int = 0  # of the token embedding and the head, where it is not `hidden`

    @property
    def layers(self) -> int:
        return sum(group.length for group in self.layer_groups)

    @property
    def attention(self) -> Attention:
        """The last layer's attention."""
        return self.layer_groups[-1].layer.attention

    @property
    def has_two_sequences(self) -> bool:
        """Whether it is an encoder-decoder, whose two sequences may differ in length."""
        return self.layer_groups[-1].layer.cross_attention is not None

    @property
    def experts(self) -> Experts | None:
        return next((group.layer.experts for group in self.layer_groups if group.layer.experts), None)

    @property
    def token_width(self) -> int:
        return self.embedding_width or self.hidden

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.token_width

    @property
    def layer_parameters(self) -> int:
        return sum(group.layer.parameters * group.length for group in self.layer_groups)

    @cached_property
    def parameters(self) -> int:
        tables = self.embedding_parameters * (2 if self.has_head and not self.tied else 1)
        return self.layer_parameters + tables + self.input_parameters + self.output_parameters


@dataclass(frozen=True)
class Component:
    """A part with weights of its own: a pipeline's text encoder, or a multimodal model's vision tower."""

    name: str
    parameters: int


@dataclass(frozen=True)
class Model:
    """What is known of the model that --model names."""

    file: str
    parameters: int  # 0 if nothing is known
    exact: bool = True  # false if `parameters` is only a lower bound
    shape: Shape | None = None  # None for an unknown architecture, of which only the weights can be counted
    caveat: str = ""  # a clause that says what is not known, and why
    dtype: str = ""  # of the checkpoint, as torch names it
    quantization: str = "none"  # of the checkpoint: none, fp8, int8 or int4
    stored_bytes: int = 0  # of all tensors, from the safetensors headers; 0 if there are none
    components: tuple[Component, ...] = ()  # all parts of a diffusers pipeline, or a model's vision parts
    is_pipeline: bool = False
    context_length: int = 0  # the longest sequence that the config allows
    quantization_bits: int = 0  # the fewest bits per quantised weight; "int4" stands for any of 1 to 7
