"""The layers of a hybrid model that carry a state from token to token, in place of attention."""
