"""Expression graphs: recording arithmetic, differentiating it and compiling it."""
