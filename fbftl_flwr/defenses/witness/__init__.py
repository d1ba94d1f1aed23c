"""The network that vetoes classes, having seen an image with a hole in it."""
