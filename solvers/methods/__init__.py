"""The methods: a file for each family, and one for each tableau."""
