"""OpenAI's /v1/responses. Nothing is stored, so each request carries its whole conversation."""
