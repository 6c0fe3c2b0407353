"""What a run or model folder holds beside its checkpoints, and opening one."""
