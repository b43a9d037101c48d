"""Conversations: messages to token ids, and an answer to its thinking, text and tool calls."""
