"""What true labels show about a model: swapped classes, or rows that it was trained on."""
