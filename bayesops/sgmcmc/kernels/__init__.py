"""The compiled inner loop. It is the same for every model, so it compiles once."""
