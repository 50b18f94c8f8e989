"""Formula text to an immutable description of responses, terms and latent variables."""
