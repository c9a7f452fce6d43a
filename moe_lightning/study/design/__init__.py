"""What a study trains: from a study file and flags to arms and their trials."""
