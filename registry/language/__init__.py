"""The language of specs: YAML with line numbers, expressions and the schema of a file."""
