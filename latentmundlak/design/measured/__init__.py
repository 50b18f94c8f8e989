"""What was recorded of a modelled variable: its family, its unit, its values and their limits."""
