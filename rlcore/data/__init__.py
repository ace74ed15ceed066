"""From data files to tokenised prompts, in a seeded order."""
