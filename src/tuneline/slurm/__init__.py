"""Cluster profiles, job scripts, chains and queries."""
