"""What an optimizer runs beside its update."""

import torch

from halfstep.runtime.torch_compat.lookup import find


def runs_other_code_in_its_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether ``optimizer.step`` has hooks or a wrapper, or whether that cannot be told."""
    hook_tables = [
        getattr(optimizer, "_optimizer_step_pre_hooks", None),
        getattr(optimizer, "_optimizer_step_post_hooks", None),
        find("torch.optim.optimizer:_global_optimizer_pre_hooks"),
        find("torch.optim.optimizer:_global_optimizer_post_hooks"),
    ]
    if any(table is None or table for table in hook_tables):
        return True
    wrapper = vars(optimizer).get("step")
    # A PyTorch scheduler's wrapper only notes that the optimizer has stepped.
    return wrapper is not None and not getattr(wrapper, "_wrapped_by_lr_sched", False)
