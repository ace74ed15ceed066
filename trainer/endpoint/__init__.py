"""An OpenAI-compatible HTTP server, through which any client can take the turns of one episode."""
