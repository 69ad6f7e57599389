"""Finding or starting ranks, and ending them."""
