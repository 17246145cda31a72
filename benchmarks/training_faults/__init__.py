"""Watches real training, healthy and with one planted fault, and counts the faults it names."""
