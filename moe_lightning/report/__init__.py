"""The parts that the reports of studies and forecasts are made of, and the ways to show them."""
