"""A proposal as a table, as JSON and as a picture."""
