"""What an absent player becomes."""
