"""Running one batch on a device."""
