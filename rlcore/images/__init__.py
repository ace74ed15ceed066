"""Images in prompts: how their files are read, and how a model's processor turns them into tokens and pixels."""
