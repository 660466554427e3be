"""The base of every setting and stored record: immutable, and validated when it is read."""

from typing import Annotated

from msgspec import Meta, Struct

NonNegativeInt = Annotated[int, Meta(ge=0, le=1_000_000_000)]
IntUpTo1024 = Annotated[int, Meta(ge=0, le=1024)]
Int1To8192 = Annotated[int, Meta(ge=1, le=8192)]
ZeroToOne = Annotated[float, Meta(ge=0, le=1)]
ZeroToBelowOne = Annotated[float, Meta(ge=0, lt=1)]
ZeroTo100 = Annotated[float, Meta(ge=0, le=100)]


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    pass
