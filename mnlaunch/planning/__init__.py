"""Memory and traffic estimates, from a model's config.json alone."""
