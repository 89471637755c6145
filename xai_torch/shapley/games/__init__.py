"""What a coalition is worth."""
