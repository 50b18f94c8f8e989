"""The expression language: its nodes, their algebra and their evaluation."""
