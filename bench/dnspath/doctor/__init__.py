"""Findings about a resolver path, from its files and from probes, and the explanation of one lookup."""
