"""A transformer's dimensions, and the parameters that follow from them."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int  # of the dense MLP, which in a mixture of experts is the shared one, or 0
    vocabulary: int
    has_head: bool = True  # projects to the vocabulary
    tied: bool = False
    gated: bool = True
    norms: int = 2  # in a layer
    norm_bias: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    learned_positions: int = 0  # rows of position and token-type embeddings
    experts: int = 0
    active_experts: int = 0
    expert_intermediate: int = 0
    router_outputs: int = 0

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def mlp_inputs(self) -> int:
        """Matrices that lead into an MLP."""
        return 2 if self.gated else 1

    @property
    def norm_parameters(self) -> int:
        return self.hidden * (2 if self.norm_bias else 1)

    @property
    def expert_parameters(self) -> int:
        """Of one layer."""
        return self.experts * (self.mlp_inputs + 1) * self.hidden * self.expert_intermediate

    @property
    def layer_parameters(self) -> int:
        qkv = self.query_width + 2 * self.kv_width
        mlp = self.mlp_inputs * self.intermediate
        matrices = self.hidden * (qkv + self.query_width + mlp + self.intermediate + self.router_outputs)
        biases = self.qkv_bias * qkv + self.output_bias * self.hidden + self.mlp_bias * (mlp + self.hidden)
        norms = self.norms * self.norm_parameters + self.qk_norm * 2 * self.head_dim
        return matrices + biases + norms + self.expert_parameters

    @property
    def embedding_parameters(self) -> int:
        return (self.vocabulary + self.learned_positions) * self.hidden

    @property
    def head_parameters(self) -> int:
        """Whether or not they are the embedding's."""
        return self.has_head * self.vocabulary * self.hidden

    @property
    def parameters(self) -> int:
        ends = self.embedding_parameters + self.norm_parameters + (0 if self.tied else self.head_parameters)
        return self.layers * self.layer_parameters + ends

    def split(self, tp: int) -> "Shape":
        """What one tensor-parallel rank holds: whole heads, copied or padded if they do not divide."""
        return replace(
            self,
            heads=share(self.heads, tp),
            kv_heads=share(self.kv_heads, tp),
            intermediate=share(self.intermediate, tp),
            expert_intermediate=share(self.expert_intermediate, tp),
            vocabulary=share(self.vocabulary, tp),
        )


def share(total: int, parts: int) -> int:
    """The largest part of an even split."""
    return -(-total // parts)
