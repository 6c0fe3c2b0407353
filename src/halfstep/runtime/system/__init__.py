"""The operating system: files, hardware, memory, signals and the terminal."""
