"""The device's side of a decode pass, from the sequences' state to their next tokens."""
