"""The simulator's commands, which `argand` finds through entry points."""
