"""The work of ``halfstep export``: the formats, their comparison with halfstep, the model card."""
