"""Which tokens run next, and where their KV cache lies. There is no tensor here."""
