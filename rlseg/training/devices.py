"""Selects the local devices, and connects to the workers in TF_CONFIG."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import gin
import numpy as np
import tensorflow as tf

from rlseg.utils.errors import UserError, check_argument, check_integer
from rlseg.utils.gpu_compatibility import warn_if_gpu_unused

# The errors that TensorFlow raises when a peer exits or times out.
LOST_WORKER_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
)


class DeviceFunction:
    """A concrete function that always runs on one device."""

    def __init__(self, function: tf.types.experimental.ConcreteFunction, device: str) -> None:
        self._function = function
        self._device = device
        self.structured_outputs = function.structured_outputs

    def __call__(self, *inputs: tf.Tensor) -> Any:
        with tf.device(self._device):
            return self._function(*map(tf.convert_to_tensor, inputs))


@gin.configurable
class Devices:
    """The distribution strategy and its collectives. Devices are fixed once TensorFlow starts.

    Every worker must call the collectives (`sum_over_workers`, `broadcast_*`) in the same order.

    Args:
        count: The number of local devices. None selects every GPU, or else one CPU. A CPU is split
            into logical devices.
        timeout: The seconds that a worker waits for the others, at start-up and in each collective.
    """

    def __init__(self, count: int | None = None, timeout: float = 1800) -> None:
        if count is not None:
            check_integer("NUM_DEVICES", count, 1)
        self.local_names = _configure_gpus(count) or _configure_cpu(count or 1)
        self.are_gpus = "GPU" in self.local_names[0]
        self.worker_count, self.worker_index = parse_tf_config()
        self.is_chief = self.worker_index == 0
        if self.worker_count > 1:
            options = create_communication_options(self.local_names, timeout)
            self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
            self.local_names = list(self.strategy.extended.worker_devices)
        elif len(self.local_names) > 1:
            # NCCL, the default, is for GPUs only.
            reduction = None if self.are_gpus else tf.distribute.ReductionToOneDevice()
            self.strategy = tf.distribute.MirroredStrategy(self.local_names, reduction)
        else:
            self.strategy = tf.distribute.get_strategy()
        self.replica_count: int = self.strategy.num_replicas_in_sync
        self._sum = tf.function(self._all_reduce, autograph=False, reduce_retracing=True)

    def __str__(self) -> str:
        device_type = "GPU" if self.are_gpus else "CPU"
        noun = "devices" if len(self.local_names) > 1 else "device"
        workers = f" on each of {self.worker_count} workers" if self.worker_count > 1 else ""
        return f"{len(self.local_names)} {device_type} {noun}{workers}"

    def trace_on_device(
        self, device: str, function: Callable[..., Any], *specs: tf.TensorSpec, xla: bool = False
    ) -> DeviceFunction:
        """Traces `function` for tensors of `specs`, to run on `device` with its copy of the weights."""
        # Outside the strategy's scope, a mirrored variable resolves to its first copy.
        with self.strategy.scope(), tf.device(device):
            compiled = tf.function(function, autograph=False, jit_compile=xla)
            return DeviceFunction(compiled.get_concrete_function(*specs), device)

    def sum_over_workers(self, array: np.ndarray) -> np.ndarray:
        """Returns the elementwise sum of every worker's `array`."""
        return array if self.worker_count == 1 else self._sum(tf.constant(array)).numpy()

    def broadcast_array(self, array: np.ndarray) -> np.ndarray:
        """Returns the chief's `array`. Its shape and dtype must be the same on every worker."""
        return self.sum_over_workers(array if self.is_chief else np.zeros_like(array))

    def broadcast_value(self, value: Any) -> Any:
        """Returns the chief's `value`, which must be JSON-serializable."""
        data = np.frombuffer(json.dumps(value).encode(), np.uint8).astype(np.int64)
        length = self.broadcast_array(np.array([data.size]))
        return json.loads(self.broadcast_array(np.resize(data, length)).astype(np.uint8).tobytes())

    def _all_reduce(self, x: tf.Tensor) -> tf.Tensor:
        def mask_replica(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
            return x * tf.cast(
                context.replica_id_in_sync_group % len(self.local_names) == 0, x.dtype
            )

        per_replica = self.strategy.experimental_distribute_values_from_function(mask_replica)
        return self.strategy.reduce(
            "SUM", self.strategy.run(tf.identity, (per_replica,)), axis=None
        )


def create_communication_options(
    devices: list[str], timeout: float
) -> tf.distribute.experimental.CommunicationOptions:
    """Selects NCCL between GPUs, since TensorFlow's default is a slow ring over gRPC."""
    backends = tf.distribute.experimental.CommunicationImplementation
    return tf.distribute.experimental.CommunicationOptions(
        timeout_seconds=timeout,
        implementation=backends.NCCL if "GPU" in devices[0] else backends.RING,
    )


def parse_tf_config() -> tuple[int, int]:
    """Returns the worker count and this worker's index. Index 0 is the chief."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config:
            return 1, 0
        roles = [
            (role, index)
            for role in ("chief", "worker")
            for index in range(len(config["cluster"].get(role, [])))
        ]
        return len(roles), roles.index((config["task"]["type"], config["task"]["index"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(
            'TF_CONFIG must look like {"cluster": {"worker": ["host1:12345", "host2:12345"]}, '
            '"task": {"type": "worker", "index": 0}}, with an index that is in the list.'
        ) from None


def _configure_gpus(count: int | None) -> list[str]:
    gpus = tf.config.list_physical_devices("GPU")
    check_argument(
        not gpus or (count or 0) <= len(gpus),
        f"NUM_DEVICES is {count}, but TensorFlow detects only {len(gpus)} GPUs. Lower it.",
    )
    if not gpus:
        return []
    with contextlib.suppress(RuntimeError):  # raised if TensorFlow is already initialized
        tf.config.set_visible_devices(gpus[:count], "GPU")
    return _list_logical_devices("GPU", count)


def _configure_cpu(count: int) -> list[str]:
    warn_if_gpu_unused()
    if count > 1:
        (cpu,) = tf.config.list_physical_devices("CPU")
        with contextlib.suppress(RuntimeError):
            logical_devices = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, logical_devices)
    return _list_logical_devices("CPU", count)


def _list_logical_devices(device_type: str, count: int | None) -> list[str]:
    # Listing the logical devices themselves would start TensorFlow before the workers connect.
    available_count = sum(
        len(tf.config.get_logical_device_configuration(device) or [device])
        for device in tf.config.get_visible_devices(device_type)
    )
    check_argument(
        (count or 0) <= available_count,
        f"NUM_DEVICES is {count}, but TensorFlow has already started with {available_count}. "
        "Restart Python.",
    )
    return [f"/{device_type}:{index}" for index in range(count or available_count)]
