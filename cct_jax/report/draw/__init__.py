"""Pages, figures, tables and animations, for any report."""
