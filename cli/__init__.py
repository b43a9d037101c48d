"""One short file a command: parse, call, print. Each imports the heavy parts only when it runs."""
