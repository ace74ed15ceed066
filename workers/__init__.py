"""What runs in Ray actors and in reward processes."""
