"""The `finish-guard` command: argument parsing, and the implementation of each subcommand."""
