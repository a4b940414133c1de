"""Gradient-boosted trees from summed histograms."""
