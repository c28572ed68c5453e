"""Makes gymnasium environments, plays episodes in them, and says what the returns show."""
