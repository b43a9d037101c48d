"""Reading a model's config by a spec's rules."""
