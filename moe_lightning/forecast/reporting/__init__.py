"""Shows a forecast as text, plots and files."""
