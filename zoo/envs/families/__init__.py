"""What is particular to some simulators: one file for each family, and one table."""
