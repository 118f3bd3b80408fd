"""Manifests, and running them with kubectl."""
