"""The `provender` command: one module for each subcommand."""
