"""The generated data of the quickstarts."""
