"""What is particular to the head: masks, eyes, intensity normalization, parameters, metrics, checks and the phantom."""
