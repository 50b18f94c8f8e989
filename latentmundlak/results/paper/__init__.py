"""The table and the figure that go into a paper."""
