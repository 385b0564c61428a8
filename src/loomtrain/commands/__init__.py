"""One small module a command. Each has `HELP`, `add_arguments` and `main`, and imports torch only once it must."""
