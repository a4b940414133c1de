"""How well a classifier does across sites, from summed histograms."""
