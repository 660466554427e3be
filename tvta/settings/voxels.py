"""The model's input: its sensor, crop and frames, and the preprocessing that the front end applies."""

from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, convert

from tvta.settings.schema import Record

Pixels = Annotated[int, Meta(ge=1, le=1024)]


class VoxelConfig(Record, frozen=True):
    frames: Annotated[int, Meta(ge=1, le=1000)] = 60
    bin_us: Annotated[int, Meta(ge=100, le=1_000_000)] = 20_000
    sensor_px: Pixels = 128
    crop_px: Pixels = 88
    cell_px: Pixels = 1  # the side of one voxel, in pixels
    normalize: bool = False  # whether the front end normalizes the mouth's position, size and event rate
    precut: bool = False  # whether a clip of up to 2 s on the model's sensor is counted whole, as DVS-Lip's are

    def __post_init__(self) -> None:
        if self.crop_px > self.sensor_px:
            raise ValueError("crop_px must not exceed sensor_px")
        if self.crop_px % (2 * self.cell_px):
            raise ValueError("crop_px must be an even multiple of cell_px")

    @property
    def side(self) -> int:
        return self.crop_px // self.cell_px

    @property
    def margin_px(self) -> int:
        return (self.sensor_px - self.crop_px) // 2

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.frames, 2, self.side, self.side


PAPER_VOXELS = VoxelConfig(precut=True)


def migrate_voxel_config(stored: Mapping[str, Any]) -> VoxelConfig:
    """Decode the `voxels` of a run or a bundle. One stored without `precut` had it only with the paper's values."""
    config = convert(stored, VoxelConfig)
    return PAPER_VOXELS if "precut" not in stored and config == VoxelConfig() else config
