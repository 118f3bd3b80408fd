"""Packet capture and kernel counters, each in a process of its own."""
