"""Users' files that list pictures: their text, rows, columns and paths. Layouts build on them."""
