"""The `sciray` command, one module per subcommand."""
