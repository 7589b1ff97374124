"""The `megarl` command: one module for each subcommand."""
