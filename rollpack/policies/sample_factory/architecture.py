"""The part of an experiment's config that decides what its built-in model computes."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from rollpack.common.settings import Settings

Size = Annotated[int, Field(ge=1, le=2**20)]
Layers = Annotated[list[Size], Field(max_length=256)]


class Architecture(Settings):
    """The defaults are Sample Factory's, for configs older than a key."""

    model_config = ConfigDict(extra="ignore", strict=False)

    encoder_mlp_layers: Layers = [512, 512]  # noqa: RUF012 - pydantic copies it
    encoder_conv_architecture: str = "convnet_simple"
    encoder_conv_mlp_layers: Layers = [512]  # noqa: RUF012
    decoder_mlp_layers: Layers = []  # noqa: RUF012
    nonlinearity: Literal["elu", "relu", "tanh"] = "elu"
    use_rnn: bool = True
    rnn_type: Literal["gru", "lstm"] = "gru"
    rnn_size: Size = 512
    rnn_num_layers: Annotated[int, Field(ge=1, le=256)] = 1
    actor_critic_share_weights: bool = True
    adaptive_stddev: bool = True
    continuous_tanh_scale: float = 0.0
    obs_subtract_mean: float = 0.0
    obs_scale: Annotated[float, Field(gt=0)] = 1.0
    normalize_input: bool = True
    normalize_input_keys: list[str] | None = None
