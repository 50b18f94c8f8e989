"""The means of a group: the sub-models and estimates that make a latent one true, and the observed ones."""
