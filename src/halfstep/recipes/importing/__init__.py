"""``halfstep import``: other projects' checkpoints as model folders."""
