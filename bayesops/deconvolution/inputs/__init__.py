"""Files in, a `Design` out: the cohort, its markers, and the genes to fit."""
