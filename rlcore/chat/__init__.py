"""From a conversation to exact token ids, and from sampled ids to a message with its tool calls."""
