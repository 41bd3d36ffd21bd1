"""The `octavo` commands, one a file. Each has `add_arguments` and `run`, and imports torch only when run."""
