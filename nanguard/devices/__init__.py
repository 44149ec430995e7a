"""Memory and the backends that read it. It knows no framework."""
