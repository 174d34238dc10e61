"""What the Jacobian at a minimum says of how well the parameters are known."""

import numpy as np

_NAMED = 8
# A parameter is entangled if the others multiply its variance by more than this.
_INFLATION = 1e4


class IdentifiabilityWarning(UserWarning):
    """The data do not determine some of the parameters."""


class Linearised:
    """The singular values of a Jacobian whose columns have unit length, so that units drop out."""

    def __init__(self, jacobian: np.ndarray, squares: float, eps: float) -> None:
        lengths = np.linalg.norm(jacobian, axis=0)
        self.idle = lengths == 0
        self._lengths = np.where(self.idle, 1.0, lengths)
        left, values, right = np.linalg.svd(jacobian / self._lengths, full_matrices=False)
        noise = eps ** (2 / 3)
        rank = int(np.sum(values > noise * values[0]))
        self._values, self._seen = values[:rank], right[:rank].T
        # How far rounding may have tilted the directions that the data see.
        self._tilt = min(noise * values[0] / values[rank - 1], np.sqrt(noise)) if rank else 0.0
        self.leverage = np.sum(left[:, :rank] ** 2, axis=1)
        self.dof = len(jacobian) - rank
        self.variance = squares / self.dof if self.dof else np.inf

    def _factors(self, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A root of the covariance for unit noise, and which quantities the data cannot tell."""
        scaled = gradients / self._lengths
        seen = scaled @ self._seen
        unseen = np.linalg.norm(scaled - seen @ self._seen.T, axis=1)
        lost = unseen > self._tilt * np.linalg.norm(scaled, axis=1)
        lost |= gradients[:, self.idle if self.dof else slice(None)].any(axis=1)
        return seen / self._values, lost

    def covariance(self, gradients: np.ndarray) -> np.ndarray:
        """Of the quantities whose gradients are the rows."""
        root, lost = self._factors(gradients)
        matrix = root @ root.T * (self.variance if self.dof else 0.0)
        matrix[lost] = matrix[:, lost] = np.inf
        return matrix

    def correlation(self, gradients: np.ndarray) -> np.ndarray:
        """It does not depend on the size of the noise."""
        root, lost = self._factors(gradients)
        lengths = np.linalg.norm(root, axis=1, keepdims=True)
        root = root / np.where(lengths > 0, lengths, 1)
        matrix = np.clip(root @ root.T, -1, 1)
        matrix[lost] = matrix[:, lost] = np.nan
        np.fill_diagonal(matrix, 1)
        return matrix

    def stderr(self, gradients: np.ndarray) -> np.ndarray:
        """The root of the diagonal of `covariance`."""
        root, lost = self._factors(gradients)
        noise = np.sqrt(self.variance) if self.dof else 0.0
        return np.where(lost, np.inf, noise * np.linalg.norm(root, axis=1))

    def complaint(self, names: list[str], sizes: np.ndarray) -> str:
        """What is wrong, if anything. A standard error beyond a parameter's size is too large."""
        if not self.dof:
            return (
                f"{len(names)} parameters leave no freedom in {len(self.leverage)} residuals, so "
                "the noise is unknown and the standard errors are infinite. Fit fewer parameters."
            )
        errors = self.stderr(np.eye(len(names)))
        entangled = (errors * self._lengths) ** 2 > _INFLATION * self.variance
        findings = {
            "The residuals do not depend on {}.": self.idle,
            "The data cannot tell these parameters apart: {}.": (
                entangled & (errors > sizes) & ~self.idle
            ),
        }
        found = [text.format(_listed(names, mask)) for text, mask in findings.items() if mask.any()]
        remedy = "Freeze some, or ask stderr_of about a combination or a prediction."
        return " ".join([*found, remedy]) if found else ""


def _listed(names: list[str], mask: np.ndarray) -> str:
    chosen = [names[k] for k in np.flatnonzero(mask)]
    return ", ".join(chosen[:_NAMED]) + f" and {len(chosen) - _NAMED} more" * (len(chosen) > _NAMED)
