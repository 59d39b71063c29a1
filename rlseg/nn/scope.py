"""Creating a model's variables, each under a stable name."""

import zlib
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class ComputeConfig:
    """The precision and kernels to compute with. Variables are float32 for every `dtype`."""

    dtype: tf.DType = tf.float32
    winograd: bool = False  # whether wide 3x3 convolutions use Winograd's algorithm
    xla: bool = False
    onednn: bool = False  # whether oneDNN runs the graph, and fuses the patterns that it recognizes
    avx2: bool = False  # whether it does so in float32 without AVX-512, which needs other patterns


@dataclass(frozen=True)
class Scope:
    """Creates variables under a name. `scope / "stem"` is a child that shares `variables`."""

    seed: int = 0
    arithmetic: ComputeConfig = field(default_factory=ComputeConfig)
    path: str = ""
    frozen: bool = False
    variables: dict[str, tf.Variable] = field(default_factory=dict)

    def __truediv__(self, name: str) -> "Scope":
        return replace(self, path=f"{self.path}{name}/")

    def freeze(self, frozen: bool = True) -> "Scope":
        """Returns a scope whose new variables are not trainable if `frozen`."""
        return replace(self, frozen=frozen)

    def constant(self, name: str, shape: int | tuple[int, ...], value: float) -> tf.Variable:
        """Creates a float32 variable that is initialized to `value`."""
        return self._create_variable(name, np.full(shape, value, np.float32))

    def normal(self, name: str, shape: tuple[int, ...], std: float) -> tf.Variable:
        """Creates a normally distributed variable, seeded by its path and so independent of others."""
        rng = np.random.default_rng([self.seed, zlib.crc32((self.path + name).encode())])
        return self._create_variable(name, rng.standard_normal(shape, np.float32) * np.float32(std))

    def _create_variable(self, name: str, value: np.ndarray) -> tf.Variable:
        variable = tf.Variable(value, trainable=not self.frozen, name=self.path + name)
        self.variables[self.path + name] = variable
        return variable
