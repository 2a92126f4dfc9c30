"""Split bulk RNA-seq counts into their sources. The public names are those of `bayesops`."""
