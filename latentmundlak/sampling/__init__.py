"""A density to draws."""
