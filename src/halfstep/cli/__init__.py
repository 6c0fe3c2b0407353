"""The ``halfstep`` command."""
