"""The network's sizes. The defaults are the `paper` preset."""

from typing import Annotated, Literal

from msgspec import Meta

from tvta.settings.schema import Int1To8192, Record, ZeroToBelowOne, ZeroToOne

SequenceType = Literal["mamba", "gru", "lstm"]
# Training corrupts memory on a CPU when a strided 1 x 1 convolution does not fill a vector register (torch 2.13).
Width = Annotated[int, Meta(ge=16, le=8192, multiple_of=16)]


class MambaConfig(Record, frozen=True):
    state: Annotated[int, Meta(ge=1, le=256)] = 16
    conv: Annotated[int, Meta(ge=1, le=16)] = 4
    expand: Annotated[int, Meta(ge=1, le=16)] = 2


class ModelConfig(Record, frozen=True):
    embedding_frames: Annotated[int, Meta(ge=1, le=15)] = 5
    embedding_kernel: Annotated[int, Meta(ge=1, le=15)] = 7
    widths: tuple[Width, Width, Width, Width] = (64, 128, 256, 512)
    blocks_per_stage: Annotated[int, Meta(ge=1, le=16)] = 2
    drop_path: tuple[ZeroToBelowOne, ZeroToBelowOne, ZeroToBelowOne, ZeroToBelowOne] = (0.05, 0.10, 0.15, 0.20)
    skip_empty_frames: bool = False  # in training; batch norm then sees few empty frames
    spiking: bool = False  # use the spiking ResNet as the encoder
    neurons_per_channel: Annotated[int, Meta(ge=1, le=8)] = 2  # of a spiking encoder
    pruned: ZeroToBelowOne = 0.25  # the fraction of each spiking neuron's weights removed after training
    # The channels, kernel and stride of each core of a Speck chip. If set, these layers replace the ResNet.
    speck_layers: tuple[tuple[Width, Int1To8192, Int1To8192], ...] = ()
    speck_event_share: ZeroToOne = 0.5  # the fraction of each batch that is simulated event by event
    speck_operations_per_event: Annotated[int, Meta(ge=1, le=1_000_000)] = 1350  # over all cores; more are penalised

    tda: SequenceType | Literal["none"] = "mamba"
    tda_hidden: Int1To8192 = 128
    tda_temperature: Annotated[float, Meta(gt=0, le=100)] = 1.0
    mamba: MambaConfig = MambaConfig()

    gru_hidden: Int1To8192 = 1024
    gru_layers: Annotated[int, Meta(ge=1, le=16)] = 3
    gru_dropout: ZeroToBelowOne = 0.2

    vga: SequenceType | Literal["none"] = "lstm"
    segment_frames: Int1To8192 = 5
    segment_kernel: Annotated[int, Meta(ge=1, le=15)] = 5
    segment_hidden: Int1To8192 = 1024
    attention_hidden: Int1To8192 = 512
    gate_start: Annotated[float, Meta(ge=-100, le=100)] = -2.0

    def __post_init__(self) -> None:
        for name in ("embedding_frames", "embedding_kernel", "segment_kernel"):
            if getattr(self, name) % 2 == 0:
                raise ValueError(f"{name} must be odd")
        if self.spiking and self.speck_layers:
            raise ValueError("spiking and speck_layers select different encoders; set only one")

    @property
    def feature_width(self) -> int:
        """The number of input channels of the decoder."""
        return self.speck_layers[-1][0] if self.speck_layers else self.widths[-1]
