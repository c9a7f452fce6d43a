"""The parts that the reports of studies and forecasts are made of, and the three ways to show them."""
