"""The minimiser, its step strategies, and the linearised problems that it steps on."""
