"""The relay behind an HTTP transport, for a provider's SDK in the run's own process."""
