"""A row of the family tables: how one model_type builds its layers."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..config import Config
from ..errors import UncountableError
from ..shape import Activation, Attention, Layer, Mlp, Norm, Run, Shape
from .tasks import Task, labels

Switch = bool | str  # fixed, or the name of the config's flag

# Parts that many rows share.
TIED = {"tie_word_embeddings": True}
WINDOW = {"sliding_window": 4096}
BIASABLE: dict[str, Any] = {"qkv_bias": "attention_bias", "output_bias": "attention_bias"}
PLAIN_HEADS = {"num_key_value_heads": "", "head_dim": ""}

_SPELLED_OUT = {"gelu_new", "gelu_fast", "gelu_python", "gelu_python_tanh", "gelu_accurate", "quick_gelu"}
_WITH_WEIGHTS = {"prelu", "xielu"}


def linear(inputs: int, outputs: int) -> int:
    """The parameters of a projection with a bias."""
    return (inputs + 1) * outputs


def with_vectors(layer: Layer, parameters: int) -> Layer:
    return replace(layer, vector_parameters=layer.vector_parameters + parameters)


def with_attention(layer: Layer, **changes: Any) -> Layer:
    return replace(layer, attention=replace(layer.attention, **changes))


def with_cross_attention(layer: Layer) -> Layer:
    """And the norm that goes with it."""
    return replace(
        layer,
        cross_attention=replace(layer.attention, one_projection=False),
        norms=layer.norms + 1,
        vector_parameters=layer.vector_parameters // layer.norms * (layer.norms + 1),
    )


def with_ends(shape: Shape, ahead: int = 0, after: int = 0) -> Shape:
    return replace(
        shape,
        input_parameters=shape.input_parameters + ahead,
        output_parameters=shape.output_parameters + after,
    )


def with_positions(shape: Shape, positions: int, spare_rows: int = 0) -> Shape:
    return with_ends(replace(shape, learned_positions=positions), (positions + spare_rows) * shape.hidden)


def activation_of(config: Config) -> Activation:
    name = config.text("hidden_act").lower()
    if name in _WITH_WEIGHTS:
        raise UncountableError(f"the activation {name} in {config.file} has weights of its own")
    return "spelled-out" if name in _SPELLED_OUT else "relu" if name == "relu" else "kernel"


def decoder(family: "Family", config: Config, task: Task) -> Shape:
    """The layers, a last norm, and transformers' usual heads."""
    shape = family.trunk(config)
    after = family.norm_parameters(shape.hidden) + decoder_head(config, task, shape.hidden)
    return with_ends(replace(shape, has_head=task == "generate", generates=task == "generate"), after=after)


def decoder_head(config: Config, task: Task, hidden: int) -> int:
    """Any but the one that projects to the vocabulary."""
    if task in ("classify", "tag"):
        return (hidden + (task == "tag" and config.flag("token_classification_bias", True))) * labels(config)
    return linear(hidden, 2) if task == "answer" else 0


@dataclass(frozen=True)
class Family:
    """Llama without biases, unless a field says otherwise."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # what transformers assumes for an absent key
    names: Mapping[str, str] = field(default_factory=dict)  # as Config.names
    qkv_bias: Switch = False
    output_bias: Switch = False
    mlp_bias: Switch = False
    gated: Switch = True
    rotary: bool = True
    one_projection: bool = False
    parallel: Switch = False
    norm: Norm = "rms"
    norm_bias: bool = False
    norms: int = 2
    qk_norm: Switch = False
    qk_norm_for_each_head: bool = False  # or one set of weights that the heads share
    slides: Callable[[Config, int], bool] | None = None  # whether that layer has a window
    adjust: Callable[[Config, Layer, int], Layer] | None = None  # for what the fields cannot say
    build: Callable[["Family", Config, Task], Shape] = decoder
    tasks: tuple[Task, ...] = ("generate", "base", "classify", "tag", "answer")  # the first is the default

    def configured(self, config: Config) -> Config:
        return replace(config, names=self.names, defaults={**self.defaults, **config.defaults})

    def norm_parameters(self, width: int) -> int:
        return width * (1 + self.norm_bias)

    def trunk(self, config: Config) -> Shape:
        """The token embedding and the layers."""
        return Shape(
            hidden=config.size("hidden_size"),
            vocabulary=config.size("vocab_size", least=int("vocab_size" not in self.names)),
            runs=self.runs(config),
            has_head=False,
            tied=config.flag("tie_word_embeddings"),
            generates=False,
            norm=self.norm,
            dropout=config.number("residual_dropout") > 0,
            capped_logits=config.number("final_logit_softcapping") > 0,
        )

    def runs(self, config: Config) -> tuple[Run, ...]:
        plain = self._layer(config)
        layers = (self._at(config, plain, index) for index in range(config.depth("num_hidden_layers")))
        return tuple(Run(*kind) for kind in Counter(layers).items())

    def _at(self, config: Config, layer: Layer, index: int) -> Layer:
        if self._has_window(config, index):
            layer = with_attention(layer, window=config.count("sliding_window"))
        return self.adjust(config, layer, index) if self.adjust else layer

    def _has_window(self, config: Config, index: int) -> bool:
        if self.slides is None:
            return False
        kinds = config.items("layer_types")
        return kinds[index] != "full_attention" if index < len(kinds) else self.slides(config, index)

    def _layer(self, config: Config) -> Layer:
        def on(switch: Switch) -> bool:
            return config.flag(switch) if isinstance(switch, str) else switch

        hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
        attention = Attention(
            heads=heads,
            kv_heads=config.size("num_key_value_heads", heads),
            head_dim=config.size("head_dim", max(1, hidden // heads)),
            qkv_bias=on(self.qkv_bias),
            output_bias=on(self.output_bias),
            qk_norm=on(self.qk_norm),
            rotary=self.rotary,
            one_projection=self.one_projection,
            dropout=config.number("attention_dropout") > 0,
        )
        # Families that fix the width at four times the hidden size say so with a default of None.
        usual_width = 4 * hidden if "intermediate_size" in self.defaults else None
        width = config.size("intermediate_size", usual_width)
        mlp = Mlp(width, on(self.gated), on(self.mlp_bias), activation_of(config))
        normed = self.norms * hidden
        if attention.qk_norm:
            normed += attention.head_dim * (heads + attention.kv_heads if self.qk_norm_for_each_head else 2)
        vectors = self.norm_parameters(normed)
        return Layer(
            hidden, attention, mlp, norms=self.norms, vector_parameters=vectors, parallel=on(self.parallel)
        )
