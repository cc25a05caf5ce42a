"""What a solution's linearisation tells: covariances, free directions and misfits."""
