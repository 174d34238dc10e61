"""Forward sensitivities."""

from dataclasses import dataclass
from typing import ClassVar

from neuralode.adjoints.base import Sensealg


@dataclass(frozen=True)
class ForwardSensitivity(Sensealg, name="forward"):
    """Tangents beside the state, storing nothing. A gradient costs a solve for each input element."""

    reverses: ClassVar[bool] = False
