"""Number formats: running in them, emulating a GPU's on a CPU, and tracing what they break."""
