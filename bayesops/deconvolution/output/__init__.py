"""The result, its folder, its figures and its report."""
