"""What a user's `verl` imports resolve to where verl is not installed. The folders mirror verl's.

The functions have the names, arguments and return shapes of verl 0.9.1's, and grade with the built-in rewards.
The base classes of tools and agent loops are run by `rlcore.tools`.
"""
