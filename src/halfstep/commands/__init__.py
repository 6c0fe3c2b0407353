"""One file for each command: its flags, and what it does.

A command asks a model for capabilities, so no recipe is named here. Each imports what it needs when
it runs, which keeps torch out of ``--help`` and shell completion.
"""
