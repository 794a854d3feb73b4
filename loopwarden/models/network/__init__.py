"""Reaching a provider's server, and understanding its refusals."""
