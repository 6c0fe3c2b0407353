"""Number formats: running in them, rehearsing a GPU's on a CPU, and tracing what they break."""
