"""A run's folder: Parquet records and JSON files, each versioned and written atomically, with no pickle."""
