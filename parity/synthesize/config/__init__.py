"""Learning the config section of a spec from the reference's config class."""
