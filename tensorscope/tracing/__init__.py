"""The tracer, and what it records: dataflow, statistics and backward events."""
