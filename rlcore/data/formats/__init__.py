"""Reads records from parquet, JSON and CSV files."""
