"""The `fbftl` command. Each command imports what it needs only once its input is checked."""
