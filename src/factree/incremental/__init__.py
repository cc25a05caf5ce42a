"""Live estimation on the Bayes tree (Kaess et al., 2012)."""
