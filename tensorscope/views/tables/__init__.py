"""The DataFrames that users hold. Their columns are public."""
