"""Chat formats: files that say how a model marks its thinking and its tool calls."""
