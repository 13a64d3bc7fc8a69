"""Readers that lower model and data files to the graph. Nothing else knows a file format."""
