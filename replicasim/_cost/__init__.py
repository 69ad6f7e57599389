"""What a Program costs on a described machine."""
