"""The sum of one formula over the rows of a table, with a kernel that is generated for it."""
