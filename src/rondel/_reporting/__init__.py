"""The messages that a rank sends to the launcher that started it."""
