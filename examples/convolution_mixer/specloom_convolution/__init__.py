"""Keep this light: `specloom list` imports it to find the specs."""
