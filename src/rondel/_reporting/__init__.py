"""What a rank tells the launcher that started it, and the user."""
