"""The covariance of a normal approximation, in time and memory that are linear in the number of sites.

A position has the *shared* coordinates first, and then the sites' coordinates, hazard by hazard. Sites have no subject
in common, so they are independent given the shared coordinates, and the Hessian is a block arrowhead matrix. Its
inverse is stored as the shared coordinates' marginal covariance, and each site's regression on them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmed_bayes.inference.coordinates import compute_covariance_root


def multiply_blocks(blocks: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Multiply each site's entries of the (..., hazards · sites) `vectors` by its (hazards, hazards, sites) block."""
    by_hazard = vectors.reshape(*vectors.shape[:-1], *blocks.shape[1:])
    return np.einsum("ijs,...js->...is", blocks, by_hazard).reshape(vectors.shape)


@dataclass(frozen=True, eq=False)
class SiteRegression:
    """The sites' offsets from the mode, given the shared ones: shared offsets @ slopes + roots · standard normals."""

    slopes: np.ndarray  # (shared coordinates, hazards · sites)
    roots: np.ndarray  # (hazards, hazards, sites), each symmetric

    @cached_property
    def _inverse_roots(self) -> np.ndarray:
        return np.ascontiguousarray(np.linalg.inv(self.roots.T).T)

    def predict(self, shared_offsets: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return the sites' offsets whose standardized residuals are `normals`."""
        return shared_offsets @ self.slopes + multiply_blocks(self.roots, normals)

    def standardize(self, offsets: np.ndarray) -> np.ndarray:
        """Return the sites' standardized residuals at the `offsets` of whole positions."""
        shared_size = len(self.slopes)
        residuals = offsets[..., shared_size:] - offsets[..., :shared_size] @ self.slopes
        return multiply_blocks(self._inverse_roots, residuals)

    def split_gradients(self, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert gradients in the position to those in the shared coordinates and in the standardized residuals."""
        shared, by_site = gradients[..., : len(self.slopes)], gradients[..., len(self.slopes) :]
        return shared + by_site @ self.slopes.T, multiply_blocks(self.roots, by_site)


@dataclass(frozen=True, eq=False)
class Covariance:
    """The covariance of a position, as root @ rootᵀ. Each method's argument may have leading axes."""

    shared: np.ndarray
    sites: SiteRegression | None = None

    @cached_property
    def shared_root(self) -> np.ndarray:
        return compute_covariance_root(self.shared)

    @cached_property
    def _inverse_shared_root(self) -> np.ndarray:
        return np.linalg.inv(self.shared_root)

    def compute_log_density(self, offsets: np.ndarray) -> np.ndarray:
        """Return the normal's log density at `offsets` from its mean, up to a constant that depends on the size."""
        log_determinant = np.linalg.slogdet(self.shared).logabsdet
        if self.sites is not None:
            log_determinant += 2 * np.linalg.slogdet(self.sites.roots.T).logabsdet.sum()
        normals = self.whiten_offsets(offsets)
        return -(log_determinant + np.vecdot(normals, normals)) / 2

    def multiply(self, gradients: np.ndarray) -> np.ndarray:
        """Return covariance @ gradient, which is the Newton step."""
        if self.sites is None:
            return gradients @ self.shared.T
        shared_gradients, site_gradients = self.sites.split_gradients(gradients)
        shared_steps = shared_gradients @ self.shared.T
        return np.concatenate([shared_steps, self.sites.predict(shared_steps, site_gradients)], axis=-1)

    def scale_normals(self, normals: np.ndarray) -> np.ndarray:
        """Return root @ normals: offsets that have this covariance if `normals` are standard normal."""
        if self.sites is None:
            return normals @ self.shared_root.T
        shared_offsets = normals[..., : len(self.shared)] @ self.shared_root.T
        site_offsets = self.sites.predict(shared_offsets, normals[..., len(self.shared) :])
        return np.concatenate([shared_offsets, site_offsets], axis=-1)

    def whiten_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Return the normals that `scale_normals` maps to `offsets`."""
        if self.sites is None:
            return offsets @ self._inverse_shared_root.T
        shared_normals = offsets[..., : len(self.shared)] @ self._inverse_shared_root.T
        return np.concatenate([shared_normals, self.sites.standardize(offsets)], axis=-1)

    def whiten_gradients(self, gradients: np.ndarray) -> np.ndarray:
        """Convert gradients in the position to gradients in the normals of `scale_normals`."""
        if self.sites is None:
            return gradients @ self.shared_root
        shared_gradients, site_gradients = self.sites.split_gradients(gradients)
        return np.concatenate([shared_gradients @ self.shared_root, site_gradients], axis=-1)

    def extend_offsets(self, shared_offsets: np.ndarray) -> np.ndarray:
        """Return `shared_offsets`, followed by the sites' conditional mean offsets."""
        if self.sites is None:
            return shared_offsets
        return np.concatenate([shared_offsets, shared_offsets @ self.sites.slopes], axis=-1)
