"""What the Hugging Face Trainer's settings mean to halfstep, and which of them it refuses."""

from typing import Any

from halfstep.integrations.requirements import COMMUNICATES, refuse

_WITHOUT_SHARDING = "Use plain data parallelism, or transformers' own Trainer."
_DATA_PARALLEL = ("NO", "MULTI_CPU", "MULTI_GPU")
_SHARDING_NAMES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_UPDATES_IN_BACKWARD = ("lomo", "layerwise")  # parts of the names of such optimizers


def precision_of(args: Any, accelerator: Any) -> str:
    """Return the precision that the ``TrainingArguments`` or ``accelerate launch`` ask for."""
    if args.bf16 or accelerator.mixed_precision == "bf16":
        return "bf16"
    if args.fp16 or accelerator.mixed_precision == "fp16":
        return "fp16"
    if args.tf32:
        return "tf32"
    # A choice that rests on a timing may come out differently in the next run.
    if args.tf32 is False or args.full_determinism:
        return "fp32"
    return "auto"


def require_supported_arguments(args: Any) -> None:
    """Refuse the ``TrainingArguments`` under which a pass cannot be replayed."""
    if args.deepspeed:
        refuse("DeepSpeed", COMMUNICATES, _WITHOUT_SHARDING)
    if args.fsdp:
        refuse("the Trainer's FSDP", COMMUNICATES, _WITHOUT_SHARDING)
    if getattr(args, "parallelism_config", None) is not None:
        refuse("a parallelism_config", COMMUNICATES, _WITHOUT_SHARDING)
    optimizer = str(getattr(args.optim, "value", args.optim))
    if any(part in optimizer for part in _UPDATES_IN_BACKWARD):
        reason = "it updates the weights during the backward pass, which cannot be undone"
        refuse(f"the optimizer {optimizer}", reason, "Choose another optim.")
    if args.n_gpu > 1:
        refuse(
            "DataParallel, which the Trainer uses when one process sees several GPUs",
            "its threads cannot be replayed",
            f"Start the program with torchrun --nproc-per-node {args.n_gpu}, or set "
            "CUDA_VISIBLE_DEVICES to one GPU.",
        )


def require_supported_accelerator(accelerator: Any) -> None:
    """Refuse what ``accelerate launch`` or its configuration file may have turned on."""
    kind = accelerator.distributed_type.value
    if kind not in _DATA_PARALLEL:
        reason = "only plain data parallelism on CPUs and CUDA GPUs can be replayed"
        refuse(_SHARDING_NAMES.get(kind, kind), reason, _WITHOUT_SHARDING)
    if accelerator.mixed_precision == "fp8":
        refuse("fp8", "it is not one of halfstep's precisions", "Use bf16, or leave it open.")
