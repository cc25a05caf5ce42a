"""What follows from a solved trajectory: the dense map, and the errors."""
