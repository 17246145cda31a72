"""Loads `hf:NAME` through transformers, and through PEFT if it is an adapter."""
