"""What a Lightning Trainer's settings mean to halfstep, and which of them it refuses.

Classes are told by name, since each exists in two packages.
"""

import inspect
from typing import Any

import torch

from halfstep.integrations.requirements import COMMUNICATES, refuse

_PACKAGES = ("lightning", "lightning_fabric", "pytorch_lightning")
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_FP32_PLUGINS = ("Precision", "PrecisionPlugin", "MixedPrecision", "MixedPrecisionPlugin")
_FP64_PLUGINS = ("DoublePrecision", "DoublePrecisionPlugin")
_PRECISIONS = {"bf16-mixed": "bf16", "16-mixed": "fp16", "64-true": "fp32"}


def precision_of(trainer: Any) -> str:
    """Return the precision that the Trainer asks for. Its default cannot be told from ``32``."""
    if trainer.precision in _PRECISIONS:
        return _PRECISIONS[trainer.precision]
    # A choice that rests on a timing may come out differently in the next run.
    return "fp32" if torch.are_deterministic_algorithms_enabled() else "auto"


def has_fp32_weights(plugin: object) -> bool:
    """Return whether a precision plug-in is Lightning's for fp32 or for mixed precision."""
    return _lightning_class(plugin) in _FP32_PLUGINS


def is_accumulating(trainer: Any) -> bool:
    """Return whether more batches will come before the next update. No public name tells."""
    return bool(trainer.fit_loop._should_accumulate())


def has_own_backward(module: Any) -> bool:
    """Return whether a ``LightningModule`` overrides ``backward``."""
    return not _is_lightnings(module.backward)


def require_supported(trainer: Any, module: Any) -> None:
    """Refuse the settings under which a training step cannot be replayed."""
    strategy = _lightning_class(trainer.strategy)
    if strategy not in _STRATEGIES:
        reason = COMMUNICATES if "XLA" not in strategy else "its passes cannot be replayed"
        refuse(strategy, reason, 'Use strategy="ddp", or take the callback out.')
    if getattr(trainer.strategy, "_ddp_comm_hook", None) is not None:
        refuse("a ddp_comm_hook", "halfstep averages the gradients itself", "Take the hook out.")
    if trainer.world_size > 1 and getattr(trainer.strategy, "_layer_sync", None) is not None:
        refuse("sync_batchnorm", COMMUNICATES, "Set sync_batchnorm=False.")

    plugin = trainer.precision_plugin
    if _lightning_class(plugin) not in (*_FP32_PLUGINS, *_FP64_PLUGINS):
        refuse(
            f"precision={trainer.precision!r} ({type(plugin).__name__})",
            "halfstep keeps fp32 master weights",
            'Use "bf16-mixed" or "16-mixed", or leave it out to have it measured.',
        )

    if not module.automatic_optimization:
        refuse(
            "manual optimization as a callback",
            "such a training_step makes updates, so it cannot be replayed",
            "Take the callback out, and call a Stepper with your optimizers in training_step. "
            "docs/frameworks.md has such a GAN.",
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        reason = "a replay would read other batches"
        refuse("training_step(dataloader_iter)", reason, "Take a batch instead.")


def _lightning_class(instance: object) -> str:
    """Name the nearest of an object's classes that is Lightning's own."""
    names = [base.__name__ for base in type(instance).__mro__ if _is_lightnings(base)]
    return names[0] if names else type(instance).__name__


def _is_lightnings(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in _PACKAGES
