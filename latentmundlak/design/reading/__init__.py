"""Data as people hold it, to plain columns, group codes and whole steps of time."""
