"""The `ops` namespace that emits ONNX nodes. `tvta.frontend.native` has the same names, and documents them."""

from export.frontend.traced.arrays import *  # noqa: F403
from export.frontend.traced.control_flow import *  # noqa: F403
from export.frontend.traced.events import *  # noqa: F403
from export.frontend.traced.maps import *  # noqa: F403
