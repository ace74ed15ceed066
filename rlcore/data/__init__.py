"""From parquet files to tokenised prompts, in a seeded order."""
