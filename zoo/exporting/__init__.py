"""Writing an agent for use outside Python."""
