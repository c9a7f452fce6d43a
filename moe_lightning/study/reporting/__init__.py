"""Shows a study's plan and results as text, plots and files."""
