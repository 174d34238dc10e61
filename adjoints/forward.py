"""Forward sensitivities."""

from dataclasses import dataclass
from typing import ClassVar

from neuralode.adjoints.base import Sensealg


@dataclass(frozen=True)
class ForwardSensitivity(Sensealg, name="forward"):
    """Tangents beside the state. A gradient costs a solve for each element of the inputs."""

    reverses: ClassVar[bool] = False
