"""A transformer's dimensions, and the parameters that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

# "rms-fp32" multiplies by its weight before it leaves fp32, as Gemma's does, and so keeps more.
Norm = Literal["rms", "rms-fp32", "layer"]
# "spelled-out" is a GELU written as separate tensor operations, as GPT-2's is.
Activation = Literal["kernel", "relu", "spelled-out"]


def share(total: int, parts: int) -> int:
    """The largest part of an even split."""
    return -(-total // parts)


class Matrix(NamedTuple):
    role: str  # q, k, v, o, gate, up, down or router: what LoRA targets name
    inputs: int
    outputs: int
    bias: bool = False

    @property
    def parameters(self) -> int:
        return (self.inputs + self.bias) * self.outputs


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
    one_projection: bool = False  # queries, keys and values are slices of one product
    dropout: bool = False
    window: int = 0  # tokens that it looks back; 0 for all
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
        """Values that the KV cache holds for a token."""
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
        """Whole heads, copied or padded if they do not divide."""
        return replace(self, heads=share(self.heads, tp), kv_heads=share(self.kv_heads, tp))


@dataclass(frozen=True)
class Mlp:
    width: int
    gated: bool = True
    bias: bool = False
    activation: Activation = "kernel"

    def matrices(self, hidden: int) -> list[Matrix]:
        roles = ("gate", "up") if self.gated else ("up",)
        into = [Matrix(role, hidden, self.width, self.bias) for role in roles]
        return [*into, Matrix("down", self.width, hidden, self.bias)]

    def split(self, tp: int) -> "Mlp":
        return replace(self, width=share(self.width, tp))


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # for one token
    each: Mlp


@dataclass(frozen=True)
class Layer:
    hidden: int
    attention: Attention
    mlp: Mlp | None  # beside experts, the shared one
    experts: Experts | None = None
    cross_attention: Attention | None = None
    norms: int = 2  # of the hidden state
    vector_parameters: int = 0  # all that is in no matrix or its bias: norms, gates, sinks
    parallel: bool = False  # attention and MLP read the same input

    @cached_property
    def matrices(self) -> tuple[Matrix, ...]:
        """All but the experts' own."""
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


class Run(NamedTuple):
    """Layers that are alike. Kinds that alternate are given as one run each."""

    layer: Layer
    length: int


@dataclass(frozen=True)
class Shape:
    hidden: int
    vocabulary: int
    runs: tuple[Run, ...]  # an encoder's come before its decoder's
    has_head: bool = True  # projects to the vocabulary
    tied: bool = False
    generates: bool = True  # false for an encoder, which has no KV cache
    norm: Norm = "rms"
    dropout: bool = False  # on what a block adds to the hidden state
    capped_logits: bool = False
    learned_positions: int = 0  # the longest sequence, if positions are embedded
    input_parameters: int = 0  # ahead of the layers, besides the token embedding: positions, towers
    output_parameters: int = 0  # after the layers, besides the head: the last norm, a pooler
    embedding_width: int = 0  # of the token embedding and the head, where it is not `hidden`

    @property
    def layers(self) -> int:
        return sum(run.length for run in self.runs)

    @property
    def attention(self) -> Attention:
        """Of the last layer."""
        return self.runs[-1].layer.attention

    @property
    def has_two_sequences(self) -> bool:
        """An encoder's and a decoder's, whose lengths may differ."""
        return self.runs[-1].layer.cross_attention is not None

    @property
    def experts(self) -> Experts | None:
        return next((run.layer.experts for run in self.runs if run.layer.experts), None)

    @property
    def token_width(self) -> int:
        return self.embedding_width or self.hidden

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.token_width

    @property
    def layer_parameters(self) -> int:
        return sum(run.layer.parameters * run.length for run in self.runs)

    @cached_property
    def parameters(self) -> int:
        tables = self.embedding_parameters * (1 + (self.has_head and not self.tied))
        return self.layer_parameters + tables + self.input_parameters + self.output_parameters
