"""Plotly and Matplotlib figures."""
