"""Questions about an exported graph, and the names of its ops and values."""
