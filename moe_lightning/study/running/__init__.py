"""Trains a study: its folder, its runs, where they run, and how long they will take."""
