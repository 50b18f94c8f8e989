"""What keeps programs for Bambi working: its private parts, views, aliases, backend and old spellings."""
